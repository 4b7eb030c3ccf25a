"""The step under way: its phases, its queued checks, and its numbers on the device."""
