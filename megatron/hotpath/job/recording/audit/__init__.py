"""Finds the file calls and host waits of chosen steps. Imported only if steps were chosen."""
