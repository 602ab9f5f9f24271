"""Names where a NaN or infinity was born.

Every step leaves a `tape`: its calls of models, and its loss code. When a step goes bad, `rerun` plays
the tape under the `tracer`, which follows bad values back to their birth. `HYPERHOOKS=nan` traces the
real step instead. `causes` says why it happened, `wording` writes the finding, `evidence` saves it.
"""
