"""Composition, discovery, lifecycle and hooks. Private: import from `par_host`."""
