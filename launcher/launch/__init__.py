"""Accelerate YAML to validated plan to bound processes. Only a started rank imports torch."""
