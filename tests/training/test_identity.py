"""Hashes tell apart what behaves differently, and nothing else."""

import logging
from functools import partial

import numpy as np
import torch

from marl_wm_envs.training.identity import code_identity, fingerprint

SOURCE = """
RATE = 0.1
UNUSED = 1

def helper(x):
    return x + 1

class Method:
    def learn(self, x):
        return RATE * helper(x)
"""


def method(old="", new=""):
    exec(SOURCE.replace(old, new), module := {"__name__": "theirs"})
    return code_identity(module["Method"])


def test_code_counts_with_what_it_reads_but_not_with_its_comments():
    assert method() == method("UNUSED = 1", "# a note\nUNUSED = 2") and method()["RATE"] == 0.1
    assert method("0.1", "0.2") == method() | {"RATE": 0.2}
    assert len({method(*edit)["code"] for edit in ((), ("x + 1", "x + 2"), ("RATE *", "RATE /"))}) == 3


def test_objects_count_by_their_content():
    def values(n):
        (loop := [n]).append(loop)
        layer = torch.nn.Linear(1, 1, bias=False)
        layer.weight.data.fill_(n)
        optimiser = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), n)
        return loop, layer, optimiser, np.full(2, n), {"a": {n}}, partial(max, n), lambda: n

    for first, again, other in zip(values(1), values(1), values(2), strict=True):
        assert fingerprint(first) == fingerprint(again) != fingerprint(other)
    assert fingerprint({"a": 1, "b": np.int64(2)}) == fingerprint({"b": 2, "a": 1})
    assert fingerprint(logging.getLogger("a")) == fingerprint(logging.getLogger("b"))
