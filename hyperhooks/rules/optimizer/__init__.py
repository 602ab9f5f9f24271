"""Findings about the optimizer

Most of these rules look at the first steps, and again after a new model, a new optimizer or an unfreezing. A
rate of zero, a skipped update or one without gradients wakes them on any step. A finding that needs the whole
run as evidence comes when the run ends. Each check has the name of its code.

Whether weights move is read from checksums and samples, never from a copy of the model.
"""
