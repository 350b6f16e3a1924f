"""Metrics, benchmarks and the report."""
