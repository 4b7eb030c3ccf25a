"""The watchdog in each rank. It only reports, and only through files: see docs/hangs.md."""
