"""Sweep spec to trials to GPU pool to leaderboard. Imports no torch."""
