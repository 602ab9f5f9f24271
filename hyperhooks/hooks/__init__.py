"""Checks and recorders, one per file."""
