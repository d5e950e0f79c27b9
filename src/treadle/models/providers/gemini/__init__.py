"""This provider calls Google's Gemini API."""
