"""From feedback layouts to examples and their splits."""
