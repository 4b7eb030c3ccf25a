"""Describes an out-of-memory error, and keeps the peak memory of each period of the job."""
