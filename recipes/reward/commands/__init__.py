"""What a trained reward model is used for."""
