"""Turns step records and traces into findings, offline. It never imports torch.

`sources` reads files into a `Run`, `model` replays its steps, `diagnosis` finds what slows them,
and `figures` measures speed and memory. `results` joins these into what each command concludes.
"""
