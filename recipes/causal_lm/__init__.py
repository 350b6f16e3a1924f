"""Causal language-model fine-tuning on text or chat data."""
