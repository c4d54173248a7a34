"""The true gradient of the ranks' joint loss, whatever has sharded the model.

[Note: The tape]
In its first steps, each rank of the FSDP run records the ATen operators and the collectives that
lead from its parameters to its loss. Afterwards one process joins the ranks' tapes into one graph,
in which a collective is a plain sum or concatenation. Autograd on that graph gives the gradient
that each shard should have had, which is compared with the one that the optimizer received.

Nothing of the run's own backward pass is used, so it does not matter whether torch or the user
wrote the collectives. The exception is a custom `autograd.Function` that never communicates, such
as a straight-through estimator: its backward is part of what the program means, and is taped too.

    in each rank                                  in the replay
    taper.py       when to tape, and the file     replay.py     runs the joined graph
    mode.py        where the gradient stops       exchange.py   what each collective computes
    recording.py   the graph of one rank          replicas.py   which tensors are one parameter
    memory.py      what each storage holds        fitting.py    received against true gradients
    functions.py   custom backward code           terms.py      the weight of each token
    edits.py       changes after backward         updates.py    the optimizer on whole tensors
    holdings.py    parameters and optimizers
"""
