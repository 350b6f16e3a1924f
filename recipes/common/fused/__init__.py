"""Faster layers for a stock model."""
