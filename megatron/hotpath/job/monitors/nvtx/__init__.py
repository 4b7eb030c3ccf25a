"""NVTX ranges on the step and its phases, which stay balanced and call no `stat`."""
