"""What all kinds share, on a task whose answers are known: a sample is right while its sum is above zero."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import feint
from feint.core.settings import Subject
from feint.evaluation.tasks.base import Task, Verdict
from feint.evaluation.tasks.ledger import TaskLedger

SAMPLES = [torch.tensor(x) for x in ([0.25], [0.5, 1.0], [-1.0, 0.0, 0.0], [2.0], [float("nan")])]


class Sums(Task):
    def read(self, rows):
        return [SAMPLES[row] for row in rows]

    def borrowed(self, seed):
        return nullcontext()

    def judge(self, rows, inputs):
        sums = [float(x.sum()) for x in inputs]
        return [Verdict(s if np.isnan(s) else float(s > 0), s <= 0, s, s > 0, (1, int(s > 0), -1)) for s in sums]

    def distance(self, threat, example, clean):
        return float((example - clean).abs().max())

    def search(self, ledger, tell):
        raise NotImplementedError

    def fingerprints(self):
        return {}


def ledger_at(eps):
    task = Sums(subject=Subject("sums", 2, True), index=np.arange(5), shard_size=5, device=torch.device("cpu"))
    return TaskLedger(task, np.arange(5), np.arange(5), feint.Linf(eps))


def push(ledger, by):
    places = ledger.open()
    ledger.submit(places, [ledger.x[at] - by for at in places], "push")


def test_each_budget_has_its_own_verdicts():
    ledger = ledger_at(0.5)
    for eps in (0.5, 1):
        ledger.threat = feint.Linf(eps)
        push(ledger, eps)
        ledger.conclude()
    rows = ledger.close()
    assert rows.status.tolist() == ["broken", "broken", "misclassified", "unbroken", "error"]
    assert rows.robust.T.tolist() == [[0, 1, 0, 1, 0], [0, 0, 0, 1, 0]]
    assert rows.distance.tolist() == [0.5, 1, 0, np.inf, np.inf]
    assert rows.record[1] == {"truth": None, "clean": True, "attacked": [True, False]}
    assert ledger.examples[3] is ledger.x[3]


def test_a_candidate_beyond_the_budget_is_no_example():
    ledger = ledger_at(0.1)
    push(ledger, 5)
    ledger.conclude()
    assert "broken" not in ledger.close().status


def test_a_failure_under_attack_is_never_robust():
    ledger = ledger_at(0.1)
    ledger.fail([3])
    ledger.conclude()
    rows = ledger.close()
    assert (rows.status[3], rows.robust[3, 0]) == ("error", 0)


def test_a_sample_both_certified_and_broken_raises():
    ledger = ledger_at(0.5)
    push(ledger, 0.5)
    ledger.certify(0, 0.5, "wishful thinking")
    ledger.conclude()
    with pytest.raises(RuntimeError, match="both certified and broken"):
        ledger.close()
