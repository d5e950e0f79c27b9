"""This layer holds messages, prompts, language models and embedding models."""
