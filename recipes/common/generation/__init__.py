"""Using any run whose model is a language model: generate and export."""
