"""Findings about gradient flow

These rules look at the first steps, and again after a new model, a new optimizer or an unfreezing. Each check
has the name of its code.
"""
