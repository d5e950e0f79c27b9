"""This layer reads files, indexes their chunks, searches them, and answers from the hits."""
