"""Megatron Bridge, which is no dependency of ours, fetched for the tests."""

import tempfile
from importlib import metadata

from tests import jobs

VERSION = "0.8.0"
# What it imports to train a GPT. Its own list also has gigabytes of GPU kernels.
_NEEDS = """
    datasets==5.2.0 diffusers==0.43.0 hydra-core==1.3.8 nvidia-modelopt==0.49.0 peft==0.21.0
    transformers==5.23.0
""".split()


def site():
    return jobs.fetched(f"bridge/{VERSION}", "--no-deps", f"megatron-bridge=={VERSION}")


def path():
    """Bridge and its needs, for PYTHONPATH."""
    have = {found.name.lower() for found in metadata.distributions()} - {"transformers"}
    with tempfile.NamedTemporaryFile("w") as excluded:
        print(*have, sep="\n", file=excluded, flush=True)
        needs = jobs.fetched(f"bridge/{VERSION}-needs", "--excludes", excluded.name, *_NEEDS)
    return f"{site()}:{needs}"
