"""Checks on saves, loads and resumes, and the recorder behind the `state` preset."""
