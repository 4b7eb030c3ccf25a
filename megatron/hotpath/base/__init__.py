"""Helpers that every layer may use: errors, settings, text, worker processes and staged files.

Importing these modules loads neither torch nor Megatron. Only a call of `cores.imported` does.
"""
