"""Splits a run's mean step into the ideal step and the causes of lost time.

The detectors propose `Candidate` causes. `diagnose` measures each by replaying the steps without
it, and reports those that cost enough as findings.
"""
