"""Inside the job: timers, the step record and the audit."""
