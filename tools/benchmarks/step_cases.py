"""The jobs that step.py runs, and which of them it compares."""

from typing import NamedTuple

COMMON = """
    --bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --mock-data --tokenizer-type NullTokenizer --num-workers 0 --lr 1e-4 --train-iters 2000
    --log-interval 100000 --eval-iters 0 --eval-interval 100000 --micro-batch-size 2
"""
SAMPLES_A_RANK = 4  # two microbatches
_NARROW = """
    --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64
    --vocab-size 256 --ddp-bucket-size 10000
"""
MODELS = {
    "small": f"--num-layers 2 {_NARROW}",
    "deep": f"--num-layers 24 {_NARROW}",
    "medium": """
        --num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 512
        --max-position-embeddings 512 --vocab-size 32768 --position-embedding-type rope
        --no-create-attention-mask-in-dataloader
    """,
}

_NO_CHECKS = "--no-check-for-nan-in-loss-and-grad"
_BARE = "--hotpath-disable all --hotpath-enable stack-room"
_MONITORS = "step-record,dashboard,nan-origin,watchdog,timers,audit,profiler,nvtx-ranges"
VARIANTS = {
    "stock": "--hotpath-disable all",
    "stock again": "--hotpath-disable all",
    "stock, checks off": f"--hotpath-disable all {_NO_CHECKS}",
    "patched": "",
    "recommended": "--hotpath-enable recommended",
    "pipeline-waits": "--hotpath-enable pipeline-waits",
    # Without `stack-room`, one more frame can change a step's time by several percent.
    "bare": _BARE,
    "watched": f"{_BARE},{_MONITORS},deferred-checks",
}
BUSY = "its GPU's busy time"  # in a row, in place of a second job


class Condition(NamedTuple):
    nvtx: bool = False
    file_delay_us: int = 0
    kernel_us: int = 0  # on the simulated GPU, where 0 leaves the host as the limit
    shared: int = 0  # steps in a turn that the jobs share, if the GPU is simulated


class Row(NamedTuple):
    name: str
    condition: Condition
    above: str = "stock"
    below: str = "patched"
    needs: str = ""  # any of: gpu, engine, and peers, which the simulated GPU pretends to have


class Case(NamedTuple):
    rows: list[Row]
    flags: str = ""
    engine_flags: str = ""  # with Transformer Engine only
    warm_up: int = 3  # steps that compile, and capture graphs
    turns: float = 1  # times --turns
    logs: bool = False  # add the production flags, and run as the one rank, which has the writers


_HOST_BOUND = Condition(shared=16)
_AT_LENGTH = Condition(shared=40)
_GPU_BOUND = Condition(kernel_us=500)

_DEEPSEEK = """
    --num-layers 10 --moe-layer-freq [0]+[1]*9 --num-experts 32 --expert-model-parallel-size 8
    --moe-ffn-hidden-size 512 --moe-shared-expert-intermediate-size 512 --moe-router-topk 4
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-dtype fp32 --multi-latent-attention
    --q-lora-rank 384 --kv-lora-rank 128 --qk-head-dim 64 --qk-pos-emb-head-dim 64 --v-head-dim 128
    --qk-layernorm --no-rope-fusion --swiglu --disable-bias-linear --normalization RMSNorm
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --mtp-num-layers 1
"""

CASES = {
    "eager": Case(
        [
            Row("Control", _HOST_BOUND, below="stock again"),
            Row("NVTX off", _HOST_BOUND),
            Row("NVTX off", _HOST_BOUND, below="recommended"),
            Row("NVTX off, by the clock", Condition(), needs="peers"),
            Row("NVTX on", Condition(nvtx=True, shared=4)),
            Row("NVTX on, simulated 200 us filesystem", Condition(True, 200, shared=10)),
        ]
    ),
    "production": Case(
        [Row("Production flags, printing every step", _HOST_BOUND, needs="engine")],
        flags="--log-interval 1",
        logs=True,
    ),
    "deepseek": Case([Row("DeepSeek-style", _HOST_BOUND, needs="peers engine")], flags=_DEEPSEEK),
    "watching": Case(
        [Row("All monitors and the queued checks", _AT_LENGTH, "watched", "bare", "engine")]
    ),
    "graphs": Case(
        [Row("Whole iteration", Condition(kernel_us=15), "stock, checks off", needs="gpu")],
        flags="--cuda-graph-impl full_iteration",
        engine_flags="--optimizer-cuda-graph",
        warm_up=5,
        turns=4,
    ),
    "pipeline": Case(
        [
            Row(
                "First of two stages",
                Condition(kernel_us=150),
                below="pipeline-waits",
                needs="peers engine",
            )
        ],
        flags="--pipeline-model-parallel-size 2",
    ),
    "8b": Case(  # examples/train_8b.sh, whatever the model
        [
            Row("GPU-bound", _GPU_BOUND, needs="peers engine"),
            Row("GPU-bound", _GPU_BOUND, "patched", BUSY, "peers engine"),
        ],
        warm_up=2,
        turns=0,
    ),
}
