"""Tokenise JSON Lines into a Megatron dataset. See docs/data.md.

python tools/preprocess_data.py --input corpus.jsonl --output-prefix data/corpus --append-eod \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model openai-community/gpt2
"""

import sys

from megatron.hotpath.commands.preprocess_data import main

if __name__ == "__main__":
    sys.exit(main())
