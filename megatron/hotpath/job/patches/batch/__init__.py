"""Cuts the cost of reading a microbatch and getting it to the model."""
