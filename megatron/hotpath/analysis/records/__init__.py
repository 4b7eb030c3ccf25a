"""Findings from step records."""
