"""Adds our figures to TensorBoard and W&B."""
