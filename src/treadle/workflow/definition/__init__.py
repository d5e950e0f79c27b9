"""What a program declares before anything runs: events, steps, their graph, and settings."""
