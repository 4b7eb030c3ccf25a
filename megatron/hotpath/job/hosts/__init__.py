"""Whose training loop it is. Nothing outside this package reads a loop's step or settings."""
