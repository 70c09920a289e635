"""Proofs around the search: cheap bounds before it, and tighter ones for the samples that it leaves."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from feint.attacks import PGD
from feint.core.errors import InputError
from feint.core.ledger import Ledger
from feint.core.model import Model
from feint.core.norms import L2, Linf
from feint.core.progress import Progress
from feint.core.random import derive
from feint.core.result import Check, Shard
from feint.core.run import search
from feint.core.settings import Settings
from feint.core.threat import Threat
from feint.evaluation.evaluator import Evaluator
from feint.evaluation.radii import Radii, breaks
from feint.evaluation.solver import Batch, Tuning
from feint.proofs import classifier
from feint.proofs.arithmetic import has_reduced_precision, use_ieee_arithmetic
from feint.proofs.bends import Relu
from feint.proofs.certifier import Batched, Certifier
from feint.proofs.claim import OutOfTime, Refuted
from feint.proofs.graph import Graph, Unsupported

_CROWN: tuple[tuple[Batched, ...], tuple[Batched, ...]] = (("ibp", "crown-ibp"), ("crown",))
LADDERS: dict[str, tuple[tuple[Batched, ...], tuple[Batched, ...]]] = {
    "lipschitz": (("lipschitz",), ()),
    "ibp": (("ibp",), ()),
    "crown-ibp": (("ibp", "crown-ibp"), ()),
    "wong-kolter": (("ibp",), ("wong-kolter",)),
    **dict.fromkeys(["crown", "alpha-crown", "milp"], _CROWN),
}
"""For the tightest method that is asked for, the bounds that run on batches before the search and after it."""

_TRIAL_ROWS, _TRIAL_SHARE = 16, 1 / 8
"""Cheap bounds cost about this share of a sample's search, so they must certify as many to pay."""
_MOST_ENTRIES, _MOST_CLASSES, _MOST_WEIGHTS = 1 << 14, 32, 1 << 24
_FEW_NEURONS = 64
_CROSS_CHECK = PGD(steps=8)
_MILP_SECONDS, _MILP_GAP = 60, 0.5
"""Within a budget any example will do, as long as it is well inside."""
_PROGRESS_ROWS = 64
_IEEE_NOTE = (
    "The model ran in IEEE float32, which is what the certificates cover. This process allows TF32 or bfloat16 "
    'products: set fp32_precision to "ieee" in torch.backends where you deploy the model.'
)
_REAL_ARITHMETIC_NOTE = "The certificates assume real arithmetic. Rounding in the model's own sums may void them."


def with_proofs(settings: Settings, threats: Sequence[Threat], method: str | None, seconds: float | None) -> Settings:
    """The settings with the proofs that are asked for, or an error if they cannot go together."""
    if method is not None and method not in LADDERS:
        raise InputError(f"The method is one of {', '.join(LADDERS)} and smoothing, not {method!r}.")
    if seconds is not None and (
        isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 <= seconds < math.inf
    ):
        raise InputError(f"prove takes the seconds to spend on each undecided sample, such as 30, not {seconds!r}.")
    if (method or seconds) and not all(map(classifier.supports, threats)):
        raise InputError(f"Proofs need a ball in Linf, L2 or L1, such as Linf 2/255, and not {threats[-1]}.")
    if seconds and method is None and threats[0].eps is None:
        raise InputError("prove needs a budget here, such as 2/255. With none, certify finds each sample's radius.")
    if seconds and (settings.target is not None or settings.suite is not None):
        raise InputError("Proofs are for feint's own untargeted search. Leave out the target and the suite, or prove.")
    if method == "milp":
        if any(isinstance(member, L2) for member in threats[-1].members):
            raise InputError("A linear program cannot hold a ball in L2. Leave out the method and give prove instead.")
        seconds = _MILP_SECONDS if seconds is None else seconds
    return replace(settings, proof=method, prove=float(seconds) if seconds else None)


def graph_for(
    model: Model, x: Tensor, threats: Sequence[Threat], settings: Settings, *, real_arithmetic: bool = False
) -> tuple[Graph | None, list[str]]:
    """The model's graph where proofs are asked for or may come cheaply, and notes for the user.

    With `real_arithmetic`, certificates assume that the model's sums are exact.
    """
    small = x[0].numel() <= _MOST_ENTRIES and sum(map(Tensor.numel, model.tensors())) <= _MOST_WEIGHTS
    fits = settings.target is None and settings.suite is None and threats[0].eps is not None
    cheap = fits and small and model.classes <= _MOST_CLASSES and all(map(classifier.supports, threats))
    if not (settings.proof or settings.prove or cheap):
        return None, []
    try:
        with model.borrowed(settings.seed):
            graph = classifier.graph_of(model, x)
    except Unsupported as error:
        if settings.proof:
            raise
        return None, [str(error)] if settings.prove else []
    curves = [type(bend).__name__ for bend in graph.bends.values() if not isinstance(bend, Relu)]
    if curves and settings.proof == "milp":
        raise InputError(f"MILP needs a piecewise linear model, and this one has a {curves[0]}. Leave out the method.")
    graph, is_requested = replace(graph, real_arithmetic=real_arithmetic), settings.proof or settings.prove
    if not has_reduced_precision(model.device):
        return graph, [_REAL_ARITHMETIC_NOTE] if real_arithmetic else []
    # Proofs cost the whole job its TF32 kernels, so unrequested ones must certify something.
    if not is_requested and not _certifies_any(graph, model, x[:_TRIAL_ROWS].to(model.device), threats):
        return None, []
    return graph, [_IEEE_NOTE, _REAL_ARITHMETIC_NOTE] if real_arithmetic else [_IEEE_NOTE]


def _certifies_any(graph: Graph, model: Model, x: Tensor, threats: Sequence[Threat]) -> bool:
    """Whether the default bounds certify the model's prediction on any of `x`, at the smallest positive budget."""
    certifier, threat = Certifier(graph, model.bounds), next((threat for threat in threats if threat.eps), threats[0])
    with torch.no_grad():
        labels = graph(graph.flatten(x)).argmax(1)
    return any(
        torch.stack([certifier.screen_rows(member, x, labels, group[-1]) for member in threat.members]).all(0).any()
        for group in _select_groups(graph, threats, None)
    )


def _select_groups(graph: Graph, threats: Sequence[Threat], method: str | None) -> list[tuple[Batched, ...]]:
    """The bounds that come before the search. By default, a group runs only if its last one pays."""
    few = sum(graph.nodes[at].size for at in graph.bends) <= _FEW_NEURONS
    before: tuple[Batched, ...] = LADDERS[method][0] if method else ("ibp", "crown" if few else "crown-ibp")
    if "lipschitz" in before or any(isinstance(member, Linf) for member in threats[-1].members):
        return [before]
    return [("lipschitz",), before]


class Prover(Evaluator):
    """Runs the model in IEEE arithmetic throughout. A model that turns out to be random gets the search alone."""

    @use_ieee_arithmetic()
    def __init__(
        self,
        model: Model,
        threats: Sequence[Threat],
        settings: Settings,
        x: Tensor,
        graph: Graph,
        tuning: Tuning | None = None,
    ) -> None:
        super().__init__(model, threats, settings.effort or "standard", x, settings.seed, tuning)
        if self._views.random and settings.proof:
            raise classifier.refusal("it is random")
        self._certifier, self._method, self._seconds = Certifier(graph, model.bounds), settings.proof, settings.prove
        self._groups = _select_groups(graph, threats, self._method)
        self._after = LADDERS[self._method][1] if self._method else ()

    @use_ieee_arithmetic()
    def _decide(self, batch: Batch, progress: Progress) -> Shard:
        return super()._decide(batch, progress)

    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        if self._views.random:
            return super()._search(ledger, keys, progress)
        budgeted, start = self._threats[0].eps is not None, 0.2 if self._method or self._seconds else 1
        if budgeted:
            progress("cheap bounds", 0)
            self._before_search(ledger, keys)
        checks = super()._search(ledger, keys, lambda stage, share: progress(stage, start * share))
        after = self._after_search if budgeted else self._find_radii
        after(ledger, lambda stage, share: progress(stage, start + (1 - start) * share))
        if self._certifier.graph.real_arithmetic:
            # Rounding can break a sample that is robust in real arithmetic, and the example then prevails.
            ledger.proved &= ledger.held == 1
            ledger.radius.masked_fill_((ledger.radius >= ledger.distance) & (ledger.distance > 0), 0)
        return checks

    def _before_search(self, ledger: Ledger, keys: np.ndarray) -> None:
        for level in reversed(range(len(self._threats))):
            for group in self._groups:
                if self._method or self._seconds or self._pays(ledger, level, group[-1]):
                    for method in group:
                        rows = self._bounded(ledger, _undecided(ledger, level), level, method)
                        self._cross_check(ledger, rows, level, keys)
                        ledger.certify(rows, method, level)

    def _after_search(self, ledger: Ledger, progress: Progress) -> None:
        count = len(self._threats)
        for done, level in enumerate(reversed(range(count))):
            for method in self._after:
                progress(method, done / count)
                ledger.certify(self._bounded(ledger, _undecided(ledger, level), level, method), method, level)
            if not (self._seconds or self._method == "alpha-crown"):
                continue
            rows = _undecided(ledger, level)
            for place, row in enumerate(rows):
                progress("proofs", (done + place / len(rows)) / count)
                with suppress(OutOfTime, Refuted):
                    if name := self._settle(ledger, row[None], level):
                        ledger.certify(row[None], name, level)

    def _find_radii(self, ledger: Ledger, progress: Progress) -> None:
        radii = Radii(self._certifier, ledger)
        for done, rows in enumerate(radii.rows.split(_PROGRESS_ROWS)):
            for group in (*self._groups[:-1], self._groups[-1] + self._after):
                radii.by_bounds(group[-1], rows)
            for place, row in enumerate(rows, done * _PROGRESS_ROWS):
                progress("radii", place / len(radii.rows))
                if self._seconds and self._method == "milp":
                    radii.by_milp(row[None], self._seconds)
                if self._method in ("alpha-crown", "milp"):  # a program that runs out of time may give no bound
                    radii.by_slopes(row[None])
                if self._seconds and self._method != "milp":
                    radii.by_slopes(row[None], self._seconds)

    def _pays(self, ledger: Ledger, level: int, method: Batched) -> bool:
        rows = _undecided(ledger, level)
        rows = rows[:: max(1, len(rows) // _TRIAL_ROWS)][:_TRIAL_ROWS]
        trial_count = len(rows)
        for member in self._threats[level].members:
            rows = rows[self._certifier.screen_rows(member, ledger.x[rows], ledger.labels[rows], method)]
        return len(rows) >= _TRIAL_SHARE * trial_count

    def _bounded(self, ledger: Ledger, rows: Tensor, level: int, method: Batched) -> Tensor:
        """Those of `rows` that the method certifies."""
        for member in self._threats[level].members:
            rows = rows[self._certifier.holds(member, ledger.x[rows], ledger.labels[rows], method)]
        return rows

    def _cross_check(self, ledger: Ledger, rows: Tensor, level: int, keys: np.ndarray) -> None:
        """The search will skip these rows. Should this short attack break one, the ledger raises."""
        for member in self._threats[level].members:
            if len(rows) and member.eps and self._views.access == "gradients":
                own = derive(keys[rows.cpu().numpy()], "cross-check")
                found = search(_CROSS_CHECK, self._views.fast, member, ledger.wide[rows], ledger.goal[rows], own)
                ledger.charge(rows, found)
                ledger.submit(rows, found.x, "cross-check", level)

    def _settle(self, ledger: Ledger, row: Tensor, level: int) -> str | None:
        """Optimised slopes if they are asked for, and then branching or MILP for as long as was bought."""
        certifier, x, milp = self._certifier, ledger.x[row], self._method == "milp"
        confirm = partial(breaks, ledger, row, level, "milp" if milp else "branching", math.inf)
        tasks = certifier.tasks(self._threats[level], x, ledger.labels[row], confirm)
        method = certifier.prove(tasks) if self._method == "alpha-crown" else None
        if method is not None or not self._seconds:
            return method
        deadline = time.monotonic() + self._seconds
        if not milp:
            return certifier.prove(tasks, deadline)
        return "milp" if certifier.nearest(tasks, x, deadline, ledger.exact.tolerance, _MILP_GAP) == math.inf else None


def _undecided(ledger: Ledger, level: int) -> Tensor:
    return (ledger.open(level) & (ledger.held[:, level] * ledger.clean == 1)).nonzero()[:, 0]
