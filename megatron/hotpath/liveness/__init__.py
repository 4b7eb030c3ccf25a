"""Whether a job is alive, and who holds it up. Both the commands and the job's own log ask."""
