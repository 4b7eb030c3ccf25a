"""What only a step record tells: speed, memory, goodput and slow steps."""
