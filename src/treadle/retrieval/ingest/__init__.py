"""Ingestion splits documents, embeds their chunks, and keeps a store in step with a folder."""
