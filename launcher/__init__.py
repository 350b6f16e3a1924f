"""Turns an accelerate config into bound processes, and owns the training loop. Knows no recipe."""
