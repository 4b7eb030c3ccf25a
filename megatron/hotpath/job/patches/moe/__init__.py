"""Cuts waits and host work in mixture-of-experts layers. Each patch computes stock's bits."""
