#!/usr/bin/env bash
# Trains a dense 8B GPT on one node of 8 B200s: TP=1, PP=1, DP=8.
# Flags given here go to Megatron, and override the recipe's.
#
#     examples/train_8b.sh
#     NUM_LAYERS=2 GPUS_PER_NODE=1 GLOBAL_BATCH_SIZE=4 examples/train_8b.sh
#
# The widths are Nemotron-5 8B's. That model is a Mamba hybrid, and no public script gives its
# dense proxy: the 32 layers, the vocabulary, RoPE and the learning rate are our assumptions.
#
# It needs Transformer Engine, with flash-attn or --attention-backend fused. With unfused attention
# it takes 229 to 239 GiB a GPU, and a B200 has 179.
set -euo pipefail

: "${RUN_DIR:=runs/8b}"

model=(
    --num-layers "${NUM_LAYERS:-32}"
    --hidden-size "${HIDDEN_SIZE:-4096}"
    --ffn-hidden-size "${FFN_HIDDEN_SIZE:-21504}"
    --num-attention-heads "${NUM_HEADS:-32}"
    --group-query-attention
    --num-query-groups "${NUM_QUERY_GROUPS:-8}"
    --seq-length "${SEQ_LENGTH:=8192}"
    --max-position-embeddings "$SEQ_LENGTH"
    --position-embedding-type rope
    --squared-relu
    --normalization RMSNorm
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --attention-dropout 0
    --hidden-dropout 0
    --attention-backend flash
)
training=(
    --bf16
    --micro-batch-size "${MICRO_BATCH_SIZE:-1}"
    --global-batch-size "${GLOBAL_BATCH_SIZE:-$((8 * ${GPUS_PER_NODE:-8} * ${NNODES:-1}))}"
    --train-iters "${TRAIN_ITERS:-50}"
    --lr 3e-4
    --min-lr 3e-5
    --lr-decay-style cosine
    --lr-warmup-fraction 0.01
    --eval-iters 0
    --eval-interval 1000
)
parallelism=(
    --tensor-model-parallel-size 1
    --pipeline-model-parallel-size 1
    --use-distributed-optimizer
    --overlap-grad-reduce
    --overlap-param-gather
)
logging=(
    --log-interval "${LOG_INTERVAL:-10}"
    --log-throughput
    --tensorboard-dir "$RUN_DIR/tensorboard"
)

data=(--num-workers 1 --no-create-attention-mask-in-dataloader)
if [[ -n ${DATA_PATH:-} ]]; then
    data+=(--data-path "$DATA_PATH" --split "100,0,0" --data-cache-path "$RUN_DIR/data-cache")
else
    data+=(--mock-data)
fi
if [[ -n ${TOKENIZER_MODEL:-} ]]; then
    data+=(--tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER_MODEL")
else
    data+=(--tokenizer-type NullTokenizer --vocab-size "${VOCAB_SIZE:-131072}")
fi

entry=(-m megatron.hotpath.gpt)
if [[ -n ${TRAIN_SCRIPT:-} ]]; then
    entry=(-m megatron.hotpath.run "$TRAIN_SCRIPT")
fi

exec "$(dirname "$0")/torchrun.sh" "${entry[@]}" \
    "${model[@]}" "${training[@]}" "${parallelism[@]}" "${logging[@]}" "${data[@]}" "$@"
