"""Answering a question from documents: find, read, work out, check."""
