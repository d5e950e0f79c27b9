"""This package matches each sentence of an answer to the passages that support it."""
