"""This package answers a question from documents, and checks the answer against them."""
