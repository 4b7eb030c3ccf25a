"""From a run's step record to findings."""
