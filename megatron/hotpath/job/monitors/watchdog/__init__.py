"""The watchdog in each rank. It writes the heartbeats that `hotpath status` reads.

It only reports: it never ends a job. The sentinel's process imports this package, so this file must
import nothing. See docs/hangs.md.
"""
