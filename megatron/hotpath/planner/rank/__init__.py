"""The dry run of one rank: Megatron's own start-up and steps, on the simulated GPU."""
