"""Turn JSON Lines into Megatron's .bin and .idx files, for tools/preprocess_data.py."""
