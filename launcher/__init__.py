"""Turns an accelerate config into bound processes, and owns the training loop. Knows no recipe."""

lazy from launcher.api import run
lazy from launcher.errors import UserError

__all__ = ["UserError", "run"]
