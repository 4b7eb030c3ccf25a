#!/usr/bin/env bash
# Trains a DeepSeek-style model of 16B parameters on one node of 8 B200s: EP=8, DP=8.
# Flags given here go to Megatron, and override the recipe's.
#
#     examples/train_deepseek.sh
#     NUM_LAYERS=2 GPUS_PER_NODE=2 GLOBAL_BATCH_SIZE=4 examples/train_deepseek.sh
#
# It has DeepSeek-V3's design at about DeepSeek-V2-Lite's size: latent attention, one dense layer
# and then shared and routed experts, sigmoid routing that a bias balances, and multi-token
# prediction. The learning rate and the batch are our assumptions.
#
# It needs Transformer Engine. Each node holds every expert, so the all-to-all stays inside a node.
set -euo pipefail

: "${RUN_DIR:=runs/deepseek}"

model=(
    --num-layers "${NUM_LAYERS:=27}"
    --hidden-size "${HIDDEN_SIZE:-2048}"
    --ffn-hidden-size "${FFN_HIDDEN_SIZE:-10944}"
    --num-attention-heads "${NUM_HEADS:-16}"
    --seq-length "${SEQ_LENGTH:=4096}"
    --max-position-embeddings "$SEQ_LENGTH"
    --position-embedding-type rope
    --swiglu
    --normalization RMSNorm
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --attention-dropout 0
    --hidden-dropout 0
    --mtp-num-layers 1
    --mtp-loss-scaling-factor 0.1
)
attention=(
    --multi-latent-attention
    --kv-lora-rank 512
    --qk-head-dim 128
    --qk-pos-emb-head-dim 64
    --v-head-dim 128
    --qk-layernorm
    --rope-type rope
    --no-rope-fusion
)
experts=(
    --num-experts "${NUM_EXPERTS:-64}"
    --moe-layer-freq "[0]+[1]*$((NUM_LAYERS - 1))"
    --moe-ffn-hidden-size "${EXPERT_HIDDEN_SIZE:=1408}"
    --moe-shared-expert-intermediate-size "$((2 * EXPERT_HIDDEN_SIZE))"
    --moe-router-topk 6
    --moe-router-score-function sigmoid
    --moe-router-topk-scaling-factor 2.5
    --moe-router-enable-expert-bias
    --moe-router-dtype fp32
    --moe-router-load-balancing-type seq_aux_loss
    --moe-aux-loss-coeff 1e-4
    --moe-token-dispatcher-type alltoall
    --moe-grouped-gemm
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
    --expert-model-parallel-size "${GPUS_PER_NODE:-8}"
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
    data+=(--tokenizer-type NullTokenizer --vocab-size "${VOCAB_SIZE:-102400}")
fi

entry=(-m megatron.hotpath.gpt)
if [[ -n ${TRAIN_SCRIPT:-} ]]; then
    entry=(-m megatron.hotpath.run "$TRAIN_SCRIPT")
fi

exec "$(dirname "$0")/torchrun.sh" "${entry[@]}" \
    "${model[@]}" "${attention[@]}" "${experts[@]}" \
    "${training[@]}" "${parallelism[@]}" "${logging[@]}" "${data[@]}" "$@"
