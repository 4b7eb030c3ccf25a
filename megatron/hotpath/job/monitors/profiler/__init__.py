"""Runs torch's profiler or Nsight Systems in exactly the steps that `--profile` names."""
