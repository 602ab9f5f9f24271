"""Planning before a run: pipeline splits and data mixtures. Nothing here imports torch."""
