"""Puts runtime, hooks, collector and store together."""
