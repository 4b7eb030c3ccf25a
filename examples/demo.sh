#!/usr/bin/env bash
# Tokenises Python's help topics, trains a small GPT on them, and reports on the run.
# `make demo` runs this. It writes to runs/demo, afresh each time.
set -euo pipefail
cd "$(dirname "$0")/.."

run=runs/demo
rm -rf "$run"
tokenizer=(--tokenizer-type HuggingFaceTokenizer --tokenizer-model "$run/tokenizer")

echo "Preparing the text"
python tools/demo_corpus.py "$run" >/dev/null
python tools/preprocess_data.py --input "$run/corpus.jsonl" --output-prefix "$run/corpus" \
    --append-eod "${tokenizer[@]}" >/dev/null

# NCCL allows only one rank on each GPU.
gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
device=${HOTPATH_DEVICE:-$( ((gpus)) && echo cuda || echo cpu)}
ranks=$([[ $device == cuda && $gpus == 1 ]] && echo 1 || echo 2)
port=$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')

echo "Training on $ranks rank(s), device $device. Megatron's whole log is in $run/log"
if ! python -m torch.distributed.run --nproc-per-node "$ranks" \
    --master-addr 127.0.0.1 --master-port "$port" pretrain_gpt.py --hotpath-device "$device" \
    --num-layers 2 --hidden-size 128 --num-attention-heads 4 \
    --hidden-dropout 0 --attention-dropout 0 \
    --seq-length 64 --max-position-embeddings 64 --micro-batch-size 4 --global-batch-size 16 \
    --train-iters 150 --lr 1.5e-3 --lr-warmup-iters 10 --lr-decay-style cosine \
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
    --data-path "$run/corpus_text_document" --split 95,5,0 "${tokenizer[@]}" --num-workers 0 \
    --log-interval 10 --eval-interval 150 --eval-iters 2 --tensorboard-dir "$run/tensorboard" \
    2>&1 | tee "$run/log" |
    sed -unE -e '/^\[hotpath\] [^T]/p' -e 's/.*(iteration +[0-9]+\/ +[0-9]+) .*(lm loss: \S+).*/\1  \2/p'; then
    tail -n 40 "$run/log" >&2
    exit 1
fi

python -m megatron.hotpath report "$run/tensorboard/hotpath"
