"""Sees into `torch.compile` by recomputing its graphs. The generated code and its cache keys do not change.

    while Dynamo traces    module_calls.py  notes where each module's call begins and ends
    before the backend     copying.py       copies the graph into a `Program`, whose steps memory.py sizes up
    at each real call      regions.py       decides whether a hook wants to see it
    before that call       recompute.py     runs it in interpreter.py, with the events of eager code
    after it               agreement.py     holds the real results against the recomputed ones
    around that call       taping.py        tells the NaN tape what it was given and what it returned
    after a NaN            replay.py        runs the program with autograd

To hear of it, a hook adds `Detail.COMPILED` to what it `wants`, or defines `on_compiled_call`; see
`events/compiled.py`. Any other hook hears only of real tensors.

- `calling_lines()` gives each node's own lines, and modules have the names of the real instances.
- An input that the graph writes to is cloned first, which comes as a function event of `torch.clone`.
- Where a model's own call lies inside a graph, as in a compiled step, its `RootCall` and `RootReturn` are
  recomputed events too, and come only in the passes that are recomputed. An argument that the graph never
  reads is None there. The model then counts as `Root.compiled`.
- A module that holds a graph break is called for real, and has real events. What Dynamo runs eagerly between
  two graphs gives no function or operator events.
"""
