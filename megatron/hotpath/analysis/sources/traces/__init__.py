"""Reads PyTorch profiler traces, without torch.

`files` finds the traces, and `loading` reads several at once. `reader` streams a file's events into
the arrays of `table`; for an Nsight export, `sources.nsight` fills the same arrays.

`summarize` reduces one rank's arrays to a `summary`, with the help of `timeline`, `device`, `host`,
`communication` and `step_work`. A summary is small enough to send back from a worker process.

`job` collects the ranks' summaries, and adds their `topology` and `arrivals`. `as_run` and
`host_run` turn the job into the same `Run` that a step record gives.
"""
