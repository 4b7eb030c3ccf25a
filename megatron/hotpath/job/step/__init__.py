"""The state of the step under way, which the loops and all features share."""
