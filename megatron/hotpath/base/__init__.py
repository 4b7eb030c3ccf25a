"""Plumbing that knows nothing of training. Never imports torch."""
