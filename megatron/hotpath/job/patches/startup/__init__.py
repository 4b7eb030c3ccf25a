"""Lets Megatron start without its optional libraries, and checks the job before it trains."""
