"""JSON Lines -> Megatron's .bin and .idx, behind tools/preprocess_data.py."""
