"""Reads the step records of a job's ranks into one `Run`."""
