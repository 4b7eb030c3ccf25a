"""The kinds of job on which advice is tried."""

from tests.advising import Kind

_OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
_EXPERTS = "--bf16 --num-experts 4 --expert-model-parallel-size 2 --disable-bias-linear"
_STAGES = "--bf16 --num-layers 8 --pipeline-model-parallel-size"
_SAVES = "--save saved --save-interval 2"
_HARMFUL = {
    **dict.fromkeys(("CUDA_LAUNCH_BLOCKING", "TORCH_NCCL_BLOCKING_WAIT"), 1),
    **dict.fromkeys(("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "TORCH_NCCL_ENABLE_TIMING"), 1),
}

DENSE = Kind(
    "--bf16 --use-distributed-optimizer --empty-unused-memory-level 1 --num-workers 2",
    ranks=4,
    data="indexed",
    env=_HARMFUL,
    facts={"nodes": 2},
)
EXPERTS = Kind(f"{_EXPERTS} --moe-router-load-balancing-type none")
PIPELINE = Kind(f"{_STAGES} 2 --no-overlap-p2p-communication", ranks=4, facts={"slow_stage": 1})
FP16_TENSOR = Kind("--fp16 --tensor-model-parallel-size 2", 4, "local", env=_HARMFUL)
# Only a job that cannot have `steady-gc` is told to collect by hand.
PACKED = Kind(data="conversations", settings={"patch steady-gc": "skipped"})
TUNED = Kind(
    f"{_EXPERTS.replace('--bf16', '--fp16')} --loss-scale 1024 --moe-aux-loss-coeff 0.001 "
    "--moe-router-enable-expert-bias --moe-router-score-function sigmoid"
)
# Core 0.19 is the last that saves in the background with no other package. Core 0.21 leaves
# weights that were made on the CPU there.
SAVING = Kind(f"--bf16 {_OVERLAP} {_SAVES} --use-cpu-initialization", ranks=1, core="0.19.2")
ON_CPUS = Kind(f"--fp16 --num-experts 4 --disable-bias-linear {_SAVES}", layers="cpu")

_ROUTER = "--moe-router-load-balancing-type"
_BRIDGE_STAGES = {"num_layers": 4, "pipeline_model_parallel_size": 2}
ALL = {
    "dense": DENSE,
    "experts": EXPERTS,
    "pipeline": PIPELINE,
    "fp16-tensor-local": FP16_TENSOR,
    "packed": PACKED,
    "saving": SAVING,
    "tuned": TUNED,
    "local": Kind(layers="local"),
    "fp16": Kind("--fp16"),
    "fp16-fixed-scale": Kind("--fp16 --loss-scale 1024 --use-distributed-optimizer"),
    "fp8": Kind(f"--bf16 {_OVERLAP} --fp8-format hybrid"),
    "tensor-blackwell": Kind(
        "--bf16 --tensor-model-parallel-size 2 --sequence-parallel", 4, facts={"gpu": "NVIDIA B200"}
    ),
    "context": Kind("--bf16 --context-parallel-size 2"),
    "selective": Kind("--bf16 --recompute-activations"),
    "recomputed": Kind(
        "--bf16 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    ),
    "evaluating": Kind("--bf16 --eval-iters 1 --eval-interval 2"),
    "whole-graph": Kind(f"--bf16 {_OVERLAP} --cuda-graph-impl full_iteration"),
    "layer-graphs": Kind("--bf16 --cuda-graph-impl transformer_engine"),
    "experts-local": Kind(_EXPERTS, layers="local"),
    "experts-sinkhorn": Kind(f"{_EXPERTS} {_ROUTER} sinkhorn --moe-router-topk 1"),
    "experts-top-1": Kind(f"{_EXPERTS} --moe-router-topk 1 --moe-router-pre-softmax"),
    "experts-all-gather": Kind(f"{_EXPERTS} --moe-token-dispatcher-type allgather"),
    "experts-pipeline": Kind(f"{_EXPERTS} {_STAGES} 2", 4, facts={"slow_stage": 0}),
    "four-stages": Kind(f"{_STAGES} 4", ranks=4, facts={"slow_stage": 3}),
    "interleaved": Kind(
        f"{_STAGES} 2 --num-layers-per-virtual-pipeline-stage 2", facts={"slow_stage": 1}
    ),
    "uneven-stages": Kind(
        f"{_STAGES} 2 --decoder-last-pipeline-num-layers 2", facts={"slow_stage": 0}
    ),
    "loss-as-a-layer": Kind(
        f"{_STAGES} 2 --num-layers 7 --account-for-loss-in-pipeline-split", facts={"slow_stage": 1}
    ),
    "multi-token": Kind(
        f"{_STAGES} 4 --mtp-num-layers 1 --position-embedding-type rope", 4, facts={"slow_stage": 3}
    ),
    "packed-pipeline": Kind(f"{_STAGES} 2 --micro-batch-size 1", data="conversations"),
    "stock-0.19": Kind("--bf16 --hotpath-disable graph-checks", core="0.19.2"),
    **{f"dense-{v}": Kind(core=v) for v in ("0.17.1", "0.18.2", "0.20.1")},
    **{f"experts-{v}": Kind(_EXPERTS, core=v) for v in ("0.17.1", "0.19.2")},
    "pipeline-0.19": Kind(f"{_STAGES} 2", core="0.19.2", facts={"slow_stage": 0}),
    "bridge": Kind(
        bridge={
            "": {"mixed_precision": "fp16_mixed"},
            "ddp": {"overlap_grad_reduce": False, "overlap_param_gather": False},
        }
    ),
    "bridge-pipeline": Kind(bridge={"model": _BRIDGE_STAGES}, facts={"slow_stage": 1}),
    "bridge-experts": Kind(
        bridge={
            "model": {"num_moe_experts": 4, "add_bias_linear": False, "moe_ffn_hidden_size": 64}
        }
    ),
}
