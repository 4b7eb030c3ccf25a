"""Removes the waits for the GPU that are left after the checks."""
