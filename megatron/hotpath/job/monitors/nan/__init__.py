"""Finds the module in which a NaN was born."""
