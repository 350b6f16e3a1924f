"""The fit of a linear head on cached features."""
