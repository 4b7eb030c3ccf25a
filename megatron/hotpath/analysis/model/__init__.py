"""One model of a step, which is replayed to find what each cause costs."""
