"""Records a training pass, and runs it again with something changed.

    recording     tracer.py builds a graph.py of the torch calls, and recorder.py cuts it into a tape.py for
                  each pass. state.py copies what the models hold, and loading.py notes the loaders' batches.
    running       laboratory.py runs a tape through replay.py, always from the same state. baseline.py is
                  the run that changed ones are held against.
    recognising   scores.py finds predictions and targets, sequences.py shifted targets, masks.py padding,
                  and batches.py whether one batch continues another.
    locating      narrowing.py finds the call where an influence enters, trimming.py where a row's length
                  does, and departure.py where a compiled graph differs. derivatives.py tries one backward.

The NaN tape (`hooks/nan`) and the audit's trace (`capture`) record passes too, but must leave a live run
alone and cost little. This one copies the batch, calls the user's models again and changes operands.
"""
