"""Records where a difference between the runs begins.

[Note: The trail]
The lock-step shows that a gradient or an update is wrong, and not why. So a failing check runs both
programs again, and each rank leaves a trail of the step that went wrong and of the one before it:

    values.py   sketches of each module's inputs, weights in use and output, of the gradients before
                their reduction, of the optimizer's state, and of the stored weights
    uses.py     the program's own operators that write to those tensors, or take a shard for a whole
    calls.py    the calls that treat some parameters otherwise than the rest

Up to the first wrong value the two runs are equal, since the reference has taken over every
rounding. `judge/origin` therefore only has to lay the trails side by side. It needs no rule for a
fault, and it guesses nothing.
"""
