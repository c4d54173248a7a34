"""The dry run of an unmodified script, at its full size.

`rank` launches it and ends it after two steps. `devices` tells its GPU tensors from those on the
host, and `checkpoints` keeps it from downloading, reading or writing weights.
"""
