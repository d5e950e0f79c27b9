"""Templates fill in a prompt, and parsers read the reply to it."""
