"""Decides whether a job is alive, and which ranks hold it up.

Both the commands and the watchdog inside a job use this package.
"""
