"""Code that several providers share, a module a job."""
