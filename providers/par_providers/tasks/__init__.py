"""The `tasks` service."""
