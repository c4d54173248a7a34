"""Compares a script's first step with that of one process on the joined batch.

[Note: The joined batch of a script]
The script is launched twice more, without dropout, for one step. First its ranks write down their
first weights, what their data loaders gave them, and the gradients that their optimizer got. Then
it runs with a world size of 1. That process takes over the weights, each of its loaders gives the
batches of all the ranks as one, and its gradient should be theirs.
"""
