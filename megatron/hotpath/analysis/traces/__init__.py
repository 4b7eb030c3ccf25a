"""Findings from profiler traces."""
