"""Reads users' files: step records, PyTorch traces, Nsight exports and flight-recorder dumps."""
