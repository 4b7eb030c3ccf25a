"""Measure whether storage can feed the GPUs, for `hotpath storage`.

Megatron's data loader runs with sleep in place of compute, and every node checks that the reads
came from storage and not from the page cache. benchmark.py runs the epochs. Only loader.py imports
Megatron, and only cluster.py communicates with other ranks.
"""
