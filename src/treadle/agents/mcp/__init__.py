"""Tools that come from a Model Context Protocol server."""
