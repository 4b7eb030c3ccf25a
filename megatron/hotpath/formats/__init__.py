"""What a job and the analysis share. Never imports torch."""
