"""The CSV files and sheets of an index are queried here as exact SQL tables."""
