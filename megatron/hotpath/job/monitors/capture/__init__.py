"""Answers `hotpath capture` from inside a running job."""
