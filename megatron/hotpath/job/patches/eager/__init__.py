"""Cuts the host's work in an eager step. Each patch computes the same bits as stock."""
