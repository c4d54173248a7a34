"""Pure functions from traces to findings. Nothing here imports torch or launches a rank.

`verdict.judge` is the entry point. It reads an `Evidence`, which holds the traces, in five stages:

1. Each *check* yields `Symptom`s, which say what is wrong (`checks`, `endings`, `resume`,
   `joined_batch`).
2. The *rule* of each `Cause` yields `Diagnosis` objects, which say why (`causes/`).
3. `folding` lists each symptom under the diagnosis that explains it, and returns `Finding`s.
4. `origin` adds the first wrong value to an error that has no cause or no line.
5. `inconclusive` looks for a *doubt*: a reason not to pass a run even if nothing failed.
"""
