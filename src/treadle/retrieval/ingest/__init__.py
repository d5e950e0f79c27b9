"""From documents to stored chunks: splitting, embedding, and keeping up with a folder."""
