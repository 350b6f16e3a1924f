"""From sources and file formats to rows."""
