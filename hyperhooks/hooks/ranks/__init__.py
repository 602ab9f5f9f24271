"""Faults that only a job with several ranks can have. docs/distributed.md says how they are found."""
