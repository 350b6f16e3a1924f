"""Aligning a language model with feedback directly: DPO on pairs and rankings, and KTO on thumbs."""
