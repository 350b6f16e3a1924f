"""From documents and conversations to blocks of tokens."""
