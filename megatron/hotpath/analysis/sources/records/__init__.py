"""Step records, read into one grid of ranks by steps."""
