"""Measures what only a step record shows: speed, memory, goodput, phases and slow steps."""
