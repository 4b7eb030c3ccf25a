"""The file formats and tables that a job and the analysis share. Nothing here imports torch."""
