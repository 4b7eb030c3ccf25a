"""Switch hotpath on in a Megatron tree, for `hotpath vendor`. Nothing here imports Megatron."""
