"""Moving from LlamaIndex: adapters for its integrations, and the rewriting of programs."""
