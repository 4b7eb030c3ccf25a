"""The parts of patches that change a training loop, written once for any `Host`."""
