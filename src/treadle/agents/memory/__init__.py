"""Conversations: what is kept of them, and what a model is shown."""
