"""`hotpath vendor`: Megatron trees in which hotpath is switched on. Never imports Megatron."""
