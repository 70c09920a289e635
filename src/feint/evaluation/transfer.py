"""Examples made on surrogates and scored on the user's model: `feint.attack` with `surrogates`."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feint.attacks.methods import check_fit
from feint.attacks.transfer.ensemble import Ensemble, Member
from feint.attacks.transfer.recipe import TransferAttack
from feint.attacks.transfer.substitute import Substitute
from feint.attacks.transfer.surrogates import Surrogate
from feint.core.attack import ACCESS, Attack
from feint.core.chance import mismatch
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.ledger import Ledger
from feint.core.model import Cost, Model
from feint.core.once import once
from feint.core.oracle import Oracle
from feint.core.precision import widened
from feint.core.progress import Progress
from feint.core.random import derive
from feint.core.result import Check, Shard
from feint.core.run import search
from feint.core.threat import Composite, Threat
from feint.evaluation.solver import Solver, Tuning
from feint.evaluation.transfer_ledger import TransferLedger
from feint.evaluation.transfer_sources import Sources
from feint.twin.probe import Probe

_PROBE_ENTRIES, _BATCH_ENTRIES = 1 << 15, 1 << 20
_RANDOM = "The model is random, so each accuracy is the share of right answers over its draws."
_FAILED = "A surrogate gave NaN or raised an exception on some samples. Unless they are broken, those are errors."
_IDLE = "The attack left some samples unchanged. That they are unbroken says nothing about the model."
_ASTRAY = "Surrogate {} is seldom right. Check its weights, mean, std and order of classes."


class TransferSolver(Solver):
    """Runs `attack` to its end on every row. The model sees each clean input and each example, and no more."""

    def __init__(
        self, model: Model, threat: Threat, attack: Attack, sources: Sources, seed: int, tuning: Tuning | None = None
    ) -> None:
        # The base class would study the model, which takes seconds on a large one and is of no use here.
        if isinstance(threat, Composite):
            raise InputError(f"Examples on surrogates need one norm ball, such as Linf(8 / 255), and not {threat}.")
        check_fit(attack, threat, "gradients")
        self._model, self._threats, self._seed = model, [threat], seed
        self._attack, self._sources, self.notes = attack, sources, []
        self.tuning = dict(tuning or {})
        self._low_precision = attack.low_precision and attack.access == "gradients" and not attack.minimal
        entries = sources.entries or [Surrogate.same_as("", model, sources.head)]
        if isinstance(attack, TransferAttack):
            attack.check_schedule(len(entries))
        # A substitute takes long to train, so it waits for the first shard, which has a progress bar.
        self._members = [e if isinstance(e, Substitute) else self._member(at, e) for at, e in enumerate(entries)]
        self._ensemble: Ensemble | None = None
        entries_each = sources.head[0].numel()
        model.batch = max(8 if model.device.type == "cpu" else 64, min(model.batch, _BATCH_ENTRIES // entries_each))
        self._exact = Oracle.exact(model)
        self._random = self._is_random(sources.head[: max(1, min(8, _PROBE_ENTRIES // entries_each))])
        self.notes += [_RANDOM] * self._random

    def solve(
        self, x: Tensor, labels: np.ndarray | None, targets: np.ndarray | None, index: np.ndarray, progress: Progress
    ) -> Shard:
        model, keys = self._model, derive(index, self._seed)
        self._given = self._attack.starts(index, x)
        before, ensemble = replace(model.cost), self._ensemble or self._assemble(progress)
        with model.borrowed(int(keys[0])), ensemble.borrowed(int(keys[0])):
            ledger = TransferLedger(
                self._exact, self._threats, x.to(model.device), labels, targets, random=self._random
            )
            self._search(ledger, keys, progress)
            rows = ledger.close(index)
        cost = Cost(model.cost.forward - before.forward, model.cost.backward - before.backward)
        return Shard(rows, ledger.adversarial.cpu(), cost)

    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        assert isinstance(ledger, TransferLedger) and self._ensemble is not None
        attack, ensemble, (threat,), finished = self._attack, self._ensemble, self._threats, 0
        if threat.eps == 0:
            ledger.deliver(ledger.x, attack.name)
            return []

        def report(count: int) -> None:
            nonlocal finished
            finished += count
            progress(attack.name, finished / len(keys))

        found = search(
            attack.on(ensemble) if isinstance(attack, TransferAttack) else attack,
            ensemble.oracle,
            threat,
            ledger.wide,
            Goal(ledger.goal.classes, ledger.goal.targeted, reject=ensemble.reject),
            keys,
            state={"start": self._starts(ledger, ensemble)} if attack.needs_start else None,
            stop_early=False,
            progress=report,
        )
        rows, failed = torch.arange(len(keys), device=found.x.device), found.gain.isposinf()
        ledger.charge(rows, found)
        ledger.deliver(found.x, attack.name)
        ledger.fail(rows[failed])
        self._note(_FAILED, bool(failed.any() and self._sources.entries))
        self._note(_IDLE, bool(((ledger.distance == 0) & ledger.open()).any()))
        return []

    def _starts(self, ledger: Ledger, ensemble: Ensemble) -> Tensor:
        """Inputs that meet the goal on the surrogates."""
        if self._given is not None:
            return self._given.to(ledger.wide)
        return Ledger(ensemble.oracle, self._threats, ledger.x, *ledger.classes()).nearest_rivals()

    def _member(self, number: int, surrogate: Surrogate) -> Member:
        attack, head, whose = self._attack, self._sources.head, f"Surrogate {surrogate.name}"
        surrogate.model.cost = self._model.cost
        try:
            member = Member(surrogate, head, self._threats[0], self.tuning.get(str(number)), attack.watched)
        except InputError as error:
            raise InputError(f"{whose}: {error}" if surrogate.name else str(error)) from error
        if ACCESS.index(attack.access) > ACCESS.index(access := member.views.access):
            raise InputError(
                f"{whose if surrogate.name else 'The model'} gives only {access}, and {attack.name} needs "
                f"{attack.access}. Give a surrogate that has them, or the surrogate 'substitute' to learn one."
            )
        self.tuning[str(number)] = member.views.tuning
        if surrogate.name:
            self._note(surrogate.note, bool(surrogate.note))
            self._note(_ASTRAY.format(surrogate.name), self._astray(member))
        return member

    def _astray(self, member: Member) -> bool:
        """Whether a surrogate's answers look like a mistake in the set-up, which would make the model look robust."""
        x, labels = self._sources.labelled()
        some = slice(None, None, max(1, len(x) // max(6, _PROBE_ENTRIES // x[0].numel())))
        oracle = member.oracle(self._low_precision)
        with member.model.borrowed():
            answers = oracle.scores(member.adapter(widened(x[some].to(member.model.device)))).argmax(1)
        return mismatch(labels[some].numpy(), answers.cpu().numpy(), member.model.classes) is not None

    @once
    def _assemble(self, progress: Progress) -> Ensemble:
        sources, members = self._sources, []
        for number, entry in enumerate(self._members):
            if isinstance(entry, Substitute):
                net = entry.learn(self._model, sources.data, self._seed + number, lambda stage, _: progress(stage, 0))
                self.notes.append(
                    f"A substitute was trained on {net.queries:,} queries for the model's label, "
                    f"starting from {net.seeds:,} of the samples."
                )
                learned = Model(net, bounds=self._model.bounds).bind(sources.head[:2])
                entry = self._member(number, Surrogate.same_as("substitute", learned, sources.head))
            members.append(entry)
        self._ensemble = Ensemble(members, self._low_precision)
        return self._ensemble

    def _is_random(self, x: Tensor) -> bool:
        model, x, first = self._model, widened(x.to(self._model.device)), self._members[0]
        if isinstance(first, Member) and first.model is model:
            return first.views.random
        with model.borrowed(self._seed):
            # The threat only sets the noise on the probe's inputs, and the goal plays no part.
            probe = Probe(model, x, Goal(x.new_zeros(len(x), dtype=torch.long)), self._threats[0])
            scores = self._exact.scores(probe.x)
            return probe.is_random(self._exact.scores, scores, 1e-3 * float(scores.nan_to_num(0, 0, 0).abs().max()))

    def _note(self, note: str, holds: bool) -> None:
        if holds and note not in self.notes:
            self.notes.append(note)
