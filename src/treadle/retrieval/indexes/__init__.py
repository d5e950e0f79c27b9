"""An index joins a store, ingestion and a retriever into the object that a program holds."""
