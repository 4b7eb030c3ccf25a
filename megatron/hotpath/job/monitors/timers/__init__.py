"""Timers that do not wait for the GPU, and the table that prints them."""
