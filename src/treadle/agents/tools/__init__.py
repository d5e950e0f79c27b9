"""What a model can call: the base of every tool, and its kinds."""
