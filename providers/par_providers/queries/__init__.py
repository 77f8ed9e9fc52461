"""`session_query`, as `sqlite` and `scan`. They differ only in how they find sessions."""
