"""From feedback layouts to examples, and what recipes that learn from feedback share."""
