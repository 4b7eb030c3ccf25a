"""Says why a job died: `failure` in `hotpath status` and `hotpath report`.

`explain.py` finds the rank and the kind, and has a table with one function for each kind.
"""
