"""Features: tools, middleware and commands."""
