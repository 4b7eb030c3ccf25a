"""From a run, recorded or traced, to its budget and findings."""
