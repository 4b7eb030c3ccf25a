"""A simulated GPU: one preloaded library in the place of CUDA, cuBLAS and NCCL.

docs/simgpu.md says what it can and cannot show. Only `hotpath plan` and the tests use it.
"""
