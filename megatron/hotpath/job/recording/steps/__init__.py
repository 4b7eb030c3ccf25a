"""The step record: time on the training thread, counters and files on a thread of their own."""
