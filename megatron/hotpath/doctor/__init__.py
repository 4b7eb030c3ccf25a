"""Check what a job on this machine would find, for `hotpath doctor` and `hotpath patches`.

`hotpath doctor` imports Megatron, torch and the GPU libraries only in child processes, so it
still works when one of them fails, crashes or hangs.
"""
