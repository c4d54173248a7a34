"""The true gradient of the ranks' joint loss, whatever has sharded the model.

[Note: The tape]
In its first steps, each rank of the FSDP run records the ATen operators and the collectives that
lead from its parameters to its loss. Afterwards one process joins the ranks' tapes into one graph,
in which a collective is a plain sum or concatenation. Autograd on that graph gives the gradient
that each shard should have had, which is compared with the one that the optimizer received.

Nothing of the run's own backward pass is used, so it does not matter whether torch or the user
wrote the collectives. The exception is a custom `autograd.Function` that never communicates, such
as a straight-through estimator: its backward is part of what the program means, and is taped too.

    in each rank                               in the replay
    taper.py      when to tape, and the file   differentiation.py   one step, from end to end
    step.py       weights and gradients        replay.py            runs the joined graph
    holdings.py   where each weight lies       exchange.py          what a collective computes
    mode.py       operators become nodes       replicas.py          which tensors are one weight
    flow.py       where the gradient stops     structure.py         stages, experts and biases
    functions.py  custom backward code         fitting.py           received against true
    edits.py      changes after backward       terms.py             the weight of each token
    recording.py  the graph of one rank        updates.py           the optimizer on whole tensors
    memory.py     what each storage holds
    reductions.py sum, mean or maximum
"""
