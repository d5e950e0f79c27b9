"""Finding chunks for a query, and putting them in order."""
