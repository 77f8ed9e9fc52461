"""Code that several features share, a module a job."""
