"""Timers that do not stall the device, and what prints them."""
