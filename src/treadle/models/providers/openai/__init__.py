"""This provider calls OpenAI, and servers that speak its protocols."""
