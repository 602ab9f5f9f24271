"""Findings about the data

[The audit](../audit.md) says when these rules run. Special ids are read from the tokenizer, the model's
config, its attributes such as `pad_id`, and an embedding's `padding_idx`. A declared id counts only where the
data uses it that way. Findings hold no data but the ids at fault.
"""
