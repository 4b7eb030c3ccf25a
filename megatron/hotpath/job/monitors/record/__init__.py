"""The step record: each rank's phases, waits and counters in every step."""
