"""Checks that gradients reach every part that is meant to learn."""
