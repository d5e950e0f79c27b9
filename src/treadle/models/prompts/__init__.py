"""Prompt templates, and parsers of what comes back."""
