"""Giving each sample the same bits, whatever its batch.

Kernels choose their blocking, their threads and their vector tails by the size of the whole tensor. So the result of
each such operation is defined as that of running it on one row at a time, laid out as if it were alone. That is slow,
and seldom needed: a trial finds, once for each layout, the quickest route that gives those bits on this device.

    mode.py       intercepts torch's functions, and sends each down its route
    rules.py      for each kind of operation: the definition, the quicker routes, and values that tell them apart
    attention.py  the rule for attention
    trials.py     tries the routes, and remembers the verdicts
    narrowing.py  lets later calls of a model skip the interception wherever the first needed none
    rows.py       takes a batch apart, without its padding
"""

from rollout.sampling.invariance.mode import by_row, call_model, listed_text, padded_text
from rollout.sampling.invariance.narrowing import Surveys, trainers_surveys

__all__ = ["Surveys", "by_row", "call_model", "listed_text", "padded_text", "trainers_surveys"]
