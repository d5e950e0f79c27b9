"""A store is the database in which an index keeps its chunks."""
