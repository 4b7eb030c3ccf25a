"""Megatron-LM with nothing hidden in the training step."""

__version__ = "0.1.0"
