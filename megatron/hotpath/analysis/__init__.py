"""Offline analysis: run records and traces in, findings out. Never imports torch."""
