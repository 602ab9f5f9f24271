"""Names where a NaN or infinity was born.

`hook` tells which steps are bad, and what becomes of each. Every step leaves a `tape` of `entries`: its
loss code and, during a `follow_up`, the torch calls inside the model. `search` goes through the ways to an
origin: `playback` of the tape in a sandbox, the autograd `graph`, and for a lost model a `rerun`. In a
playback or rerun the `tracer` follows bad values back to their birth; `HYPERHOOKS=nan` traces the real step.
Compiled graphs are entries too. `compiled` plays them in `pieces`, as their kernels were `fused`, and under
FSDP `shards` copies a bad call while its weights are whole.
`causes` says why it happened, `wording` writes the finding, and `evidence` keeps what `replay` needs.
"""
