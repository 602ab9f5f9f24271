"""Names where a NaN or infinity was born.

    on every step      hook.py      tells which micro-batches are bad, and what becomes of each
                       tape.py      records the loss code as entries.py, and during a follow_up.py the model
                       updates.py   tells when the optimizer has ruined a weight
    after a bad one    cases.py     decides what is worth a look and a finding; skips.py under a loss scale
                       search.py    tries the ways to an origin, in this order:
                       playback.py  repeats the taped torch calls on copies
                       graph.py     reads the real autograd graph
                       rerun.py     calls the model again, if it is lost anyway
    in compiled code   compiled.py  plays each graph in pieces.py, as its kernels were fused.py
                       shards.py    copies a bad call under FSDP, while its weights are whole
    at the end         causes.py    says why, wording.py writes the finding, and evidence.py serves `replay`

A playback and a rerun are both a player.py, in which tracer.py follows bad values back to their birth.
With `HYPERHOOKS=nan`, tracing_hook.py has it follow the real step.
"""
