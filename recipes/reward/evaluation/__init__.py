"""Benchmarks, the learning curve and the report."""
