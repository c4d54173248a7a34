"""Checks that a tensor-parallel model computes the function of the unsharded model.

[Note: The unsharded twin]
The gradient of a wrong function can be perfectly right, so the forward pass needs a witness of its
own. It has its own launch of the ranks, in which it may send collectives and switch dropout off.

1. `recording.py` keeps the weights and every module's inputs and outputs in one forward pass, and
   gathers them on the first rank of the tensor-parallel group.
2. `model.py` builds the twin: the same modules with whole weights, and none of the hooks that
   `parallelize_module`, transformers or FSDP put on them.
3. `trial.py` runs the twin on the same inputs, and `activations.py` compares at each module's entry
   and exit. The twin takes over a value that differs by rounding alone, so errors do not add up
   with depth, and a router chooses the same experts.
4. Correct programs adapt a model to its shards: they divide a number of heads, or interleave the
   rows of a fused weight. `search.py` looks for such a change that explains a difference, and
   `set_up.py` knows whether the program really made it.
"""
