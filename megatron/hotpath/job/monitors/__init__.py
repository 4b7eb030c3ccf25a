"""Features that only watch. None may end, crash or slow a job that stock would finish."""
