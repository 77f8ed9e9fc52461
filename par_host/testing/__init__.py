"""Fakes and contract suites, for applications and plugin authors."""
