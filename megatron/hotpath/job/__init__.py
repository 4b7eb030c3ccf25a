"""Everything that runs inside training."""
