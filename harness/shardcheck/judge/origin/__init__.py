"""Finds the first wrong value of a failing check, from the trails. See [Note: The trail].

stretches.py   cuts the trails at the boundaries of a step, and pairs the two runs' parts
search.py      walks them in order, to the first value that differs
wording.py     puts what it finds into words
crash.py       the same for a run that crashes
apart.py       what the wrong parameters have in common, and the healthy ones lack
findings.py    chooses the finding to retrace, and adds the result to it
"""
