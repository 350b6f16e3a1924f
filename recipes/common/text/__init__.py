"""Conversations, chat templates and the encoder."""
