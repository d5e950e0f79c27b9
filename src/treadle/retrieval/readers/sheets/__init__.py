"""CSV files and workbooks, as rows for queries and as text for an index."""
