"""Checks of what the model is fed, one per file. `evidence` gathers what they judge."""
