"""Patches whose targets are in megatron.core and torch. job/catalog.py lists every patch."""
