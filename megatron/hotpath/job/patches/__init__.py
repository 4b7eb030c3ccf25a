"""Features that change what Megatron does. None changes a loss or a checkpoint."""
