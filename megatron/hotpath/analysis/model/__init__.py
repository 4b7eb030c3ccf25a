"""A model of a training step, which is replayed with and without a cause to find its cost."""
