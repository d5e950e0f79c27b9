"""Pictures of a workflow's graph, and of one run's path through it."""
