"""PDF files: their text in reading order, and their tables."""
