"""Checks of how the loss is formed, one per file. They judge the evidence of the data checks."""
