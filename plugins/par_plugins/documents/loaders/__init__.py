"""The built-in loaders: a module a format, each with `load(path)`."""
