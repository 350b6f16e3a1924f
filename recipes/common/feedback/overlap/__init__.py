"""What rows have in common: prompts that belong together, and texts that were trained on."""
