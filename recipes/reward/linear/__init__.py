"""The feature cache, and the fit of a linear head."""
