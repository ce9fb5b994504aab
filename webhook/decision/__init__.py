"""Pod to verdict and patch, with no I/O, clock or framework. Start at `engine.decide`."""
