"""Findings about the loss

These rules read the operators of the audited passes. A loss inside a compiled model cannot be seen;
[the audit](../audit.md) says how to check it.
"""
