"""What a script has saved, going by the values in its files.

[Note: What a save must hold]
A key says little: adapters and exports rename their tensors. So a tensor in a file is recognised by
its `Fingerprint`, among the weights that the job held at each step. There are two witnesses.

The job's own `History` shows a shard, untrained weights, and trained ones that are in no file. It
cannot tell an average or a merged adapter from a wrong one. The reference can, since it saves at
the same line from the same weights: what is a live weight in its file must be one in the FSDP
run's, and anything else must be the same in both.

    files.py      groups the ranks' files into saves
    contents.py   recognises the tensors of a save
    flaws.py      says what is wrong with them
"""
