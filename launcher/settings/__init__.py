"""Typed settings, read from YAML and flags. Imports no torch."""
