"""The indexes that a program opens, and where they are kept."""
