"""This package adapts LlamaIndex's integrations to treadle, and rewrites its programs."""
