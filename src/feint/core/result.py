"""What a job found, sample by sample."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from feint.core.binomial import compute_upper_bound
from feint.core.cost import Cost
from feint.core.errors import InputError
from feint.core.export import as_csv, as_dict
from feint.core.gallery import Exhibit
from feint.core.kinds import Kind, Measure, kind_named
from feint.core.reliability import describe_unreliability
from feint.core.settings import Settings, Subject
from feint.core.statistics import wilson
from feint.core.summary import Summary
from feint.core.threat import Threat

STATUSES = ("misclassified", "broken", "certified", "unbroken", "error")
AUDIT = "An independent audit breaks nothing"
"""The name of the `Check` whose `tried` is a random sample of the unbroken samples, of which `doubts` were broken."""
AUDIT_ROUNDS = 3
"""The audits that a shard may make. It reports the last, so they share the bound's 5% chance of error."""
_CURVE_POINTS = 201

Examples = Tensor | list[Tensor]
"""One tensor for a classifier of arrays. For the other kinds, one for each sample."""


@dataclass
class Rows:
    """One entry for each sample."""

    index: np.ndarray
    """Its position in the source data."""
    label: np.ndarray
    target: np.ndarray
    """The class that the attack aimed for, or -1."""
    prediction: np.ndarray
    """The model's answer on the clean input, or -1 where it gave none."""
    adversarial_prediction: np.ndarray
    """The model's answer on the returned example, or -1."""
    status: np.ndarray
    """One of `STATUSES`, at the largest budget."""
    clean: np.ndarray
    """1 where the clean answer is right, else 0; for a random model, the share of draws that are right."""
    robust: np.ndarray
    """The same under attack, shaped (samples, budgets)."""
    distance: np.ndarray
    """The distance of the example found: 0 if misclassified, infinity if there is none."""
    margin: np.ndarray
    """How near the search came to a break, in scores: 0 or less if it got there, NaN if unknown."""
    method: np.ndarray
    """What found the example or the proof, or an empty string."""
    forward: np.ndarray
    """Forward passes that the search spent on it."""
    backward: np.ndarray
    """Gradients that the search spent on it."""
    proved: np.ndarray = field(default_factory=lambda: np.array(-np.inf))
    """The largest budget within which it is proved to keep its label, or minus infinity.

    With no budget, and with smoothing, it is the certified radius.
    """
    change: np.ndarray = field(default_factory=lambda: np.array(""))
    """What was done to the input, in words, where one norm ball does not say it. Else an empty string."""
    attacked: np.ndarray = field(default_factory=lambda: np.array(np.nan))
    """The distance that attacks alone found. `distance` is less where a proof came upon a nearer example."""
    record: np.ndarray = field(default_factory=lambda: np.array(None))
    """For tables, text, speech, scenes and policies, a dict of JSON values. Else None.

    It has the `truth`, the `clean` answer, and the `attacked` answers, one for each budget.
    """

    def __post_init__(self) -> None:
        self.attacked = np.where(np.isnan(self.attacked), self.distance, self.attacked)
        for name in ("proved", "change", "record"):
            setattr(self, name, np.broadcast_to(getattr(self, name), len(self)).copy())

    def __len__(self) -> int:
        return len(self.index)

    @property
    def exact(self) -> np.ndarray:
        """A mask of the rows whose smallest distance is known to within 1%, from a proof and an example."""
        return (self.proved >= 0.99 * self.distance) & (self.distance > 0)

    def median_radius(self, among: np.ndarray | slice = slice(None)) -> float:
        """Over the rows in the mask `among`, with 0 for those that have no certificate."""
        return float(np.median(self.proved[among].clip(0)))

    def median_distance(self, among: np.ndarray | bool = True) -> float:
        """Over the rows in the mask `among` that are not of their target class, which no change can break."""
        distance = np.where(self.status == "error", 0, self.distance)  # an error is never robust
        distance = distance[among & (self.target != self.label)]
        return float(np.median(distance)) if len(distance) else np.inf

    def select(self, rows: np.ndarray) -> Self:
        """Return the rows that a mask or an array of indices selects."""
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, c.name) for part in parts]) for c in fields(cls)))


@dataclass(frozen=True)
class Check:
    """A test of the search itself, on some samples."""

    name: str
    """What should hold, such as "More steps gain nothing"."""
    tried: int
    doubts: int
    """On how many of the samples it did not hold, after searching harder."""
    meaning: str
    """One sentence on what doubts say about the figure."""


@dataclass
class Shard:
    """The outcome for a fixed subset of the data: the unit of work and of storage."""

    rows: Rows
    adversarial: Tensor
    """On the CPU: the example found where one was found, else the input."""
    cost: Cost
    checks: list[Check] = field(default_factory=list)
    parameters: dict[int, np.ndarray] = field(default_factory=dict)
    """By the number of a threat's member, what its examples were rendered from: NaN in the other rows."""


@dataclass(frozen=True)
class Cutoff:
    """Why a result covers only a random subset of the samples."""

    limit: str
    """`timeout` or `max_queries`."""
    total_samples: int
    """The samples of the whole job."""


@dataclass(frozen=True)
class AuditBound:
    """What the audit of a random sample of unbroken samples implies for the others."""

    audited: int
    broken: int
    max_error: float
    """The one-sided 95% bound on the accuracy that the audit's attacks could remove, as a share of all samples."""


class Point(NamedTuple):
    """The robust accuracy at one budget, with its 95% interval."""

    eps: float
    accuracy: float
    low: float
    high: float


@dataclass(eq=False, repr=False)
class Result:
    """The outcome of `evaluate` or `attack`. Every fraction is over all of its `samples`."""

    rows: Rows
    threats: Sequence[Threat]
    """One for each budget, smallest first."""
    settings: Settings
    subject: Subject
    cost: Cost
    seconds: float
    checks: Sequence[Check] = ()
    notes: Sequence[str] = ()
    gallery: Sequence[Exhibit] = ()
    command: str = ""
    """What repeats the run: a shell command, or a Python call where model or data were objects."""
    examples: Examples | Callable[[], Examples] | None = None
    """`adversarial`, or what maps it from disk."""
    fitted: Any = None
    """The fitted attack that made the examples, where there is one."""
    cutoff: Cutoff | None = None
    """Set if a limit ended the run early. The rows are then a random subset, each with a complete search."""
    exception: str | None = None
    """The type and message of an exception that the model raised on a sample with the status `error`."""

    @cached_property
    def adversarial(self) -> Any:
        """Shaped like `x`: the example found where one was found, else the input.

        Samples that are not arrays of one shape come back as they were given, such as a list of strings.
        """
        if self.examples is None:
            raise InputError("This run kept no examples. Give out=, or leave keep_examples on.")
        examples = self.examples() if callable(self.examples) else self.examples
        return examples if isinstance(examples, Tensor) else self.kind.as_given(examples, self.subject)

    @property
    def kind(self) -> Kind:
        return kind_named(self.subject.kind)

    @cached_property
    def measures(self) -> dict[str, Measure]:
        """By name, the figures that the model's field uses, such as mAP: clean, and attacked at each budget."""
        return self.kind.measures(self)

    @property
    def samples(self) -> int:
        """How many rows there are."""
        return len(self.rows)

    @property
    def status(self) -> np.ndarray:
        """One of `STATUSES` for each sample, at the largest budget."""
        return self.rows.status

    @property
    def counts(self) -> dict[str, int]:
        """How many samples have each status."""
        return {status: int((self.status == status).sum()) for status in STATUSES}

    @property
    def rejected(self) -> int:
        """How many clean inputs the model declined to answer. They count as wrong."""
        return int((self.rows.prediction == self.subject.reject).sum())

    @property
    def clean_accuracy(self) -> float:
        """The accuracy with no attack."""
        return float(self.rows.clean.mean())

    @property
    def robust_accuracy(self) -> float:
        """The accuracy on the examples found at the largest budget: an upper bound on the true figure."""
        return float(self.rows.robust[:, -1].mean())

    def accuracy_at(self, eps: float) -> float:
        """The accuracy on the examples found within `eps`. It is tight only at budgets that were searched."""
        rows = self.rows
        if self.settings.smoothing:
            return self.certified_at(eps)
        # A random model loses draws on samples that do not break, and those have no distance to show for it.
        searched = sum(threat.radius <= eps for threat in self.threats)
        known = rows.robust[:, searched - 1] if searched else rows.clean * (rows.status != "error")
        return float(np.where(rows.distance > eps, known, rows.robust[:, -1]).mean())

    @property
    def certified_accuracy(self) -> float:
        """The share that is proved robust at the largest budget: a lower bound on the true figure."""
        return self.counts["certified"] / self.samples

    def certified_at(self, eps: float) -> float:
        """The share that is proved robust within `eps`."""
        return float((self.rows.proved >= eps).mean())

    @property
    def median_radius(self) -> float:
        """The median certified radius of a run with no budget, with 0 for samples that have none."""
        return self.rows.median_radius()

    @property
    def confidence(self) -> float | None:
        """That of each certificate, if they are statistical. None where they are proofs."""
        return None if self.settings.smoothing is None else 1 - self.settings.smoothing["alpha"]

    @property
    def certified_by(self) -> dict[str, int]:
        """How many samples each method certified, most first."""
        return dict(Counter(self.rows.method[self.status == "certified"].tolist()).most_common())

    @property
    def clean_interval(self) -> tuple[float, float]:
        """The 95% interval, for samples drawn at random from a larger population."""
        return wilson(self.clean_accuracy, self.samples)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """The same for `robust_accuracy`."""
        return wilson(self.robust_accuracy, self.samples)

    @property
    def curve(self) -> list[Point]:
        """The robust accuracy at each budget, smallest first; with no budget, at up to 201 of the distances found."""
        if self.threats[-1].eps is None:
            found = self.rows.proved if self.settings.smoothing else self.rows.distance
            found = np.append(found[np.isfinite(found)], 0)
            budgets = np.unique(np.quantile(found, np.linspace(0, 1, _CURVE_POINTS), method="nearest")).tolist()
            shares = [self.accuracy_at(eps) for eps in budgets]
        else:
            budgets = [threat.radius for threat in self.threats]
            shares = [float(column.mean()) for column in self.rows.robust.T]
        return [Point(eps, share, *wilson(share, self.samples)) for eps, share in zip(budgets, shares, strict=True)]

    @property
    def success_rate(self) -> float:
        """The share of returned inputs that get a wrong answer or, with a target, that one. A rejection is neither."""
        rows = self.rows
        hit = (rows.target < 0) | (rows.adversarial_prediction == rows.target)
        hit &= rows.adversarial_prediction != self.subject.reject
        return float((hit & (rows.adversarial_prediction != rows.label) & (rows.status != "error")).mean())

    @property
    def median_distance(self) -> float:
        """The median distance of the examples, with misclassified and error rows at 0 and unbroken at infinity."""
        return self.rows.median_distance()

    @property
    def broken_by(self) -> dict[str, int]:
        """How many samples each method broke, most first."""
        return dict(Counter(self.rows.method[self.status == "broken"].tolist()).most_common())

    @property
    def least_effort(self) -> Cost | None:
        """The fewest forward passes, and the fewest gradients, that any unbroken sample got."""
        rows = self.rows
        survivors = (rows.status == "unbroken") & (rows.target != rows.label)
        if not survivors.any():
            return None
        return Cost(int(rows.forward[survivors].min()), int(rows.backward[survivors].min()))

    @property
    def audit_bound(self) -> AuditBound | None:
        """How far the audit's attacks could still lower `robust_accuracy`, or None if nothing was audited."""
        audit = next((check for check in self.checks if check.name == AUDIT and check.tried), None)
        unbroken_count = int(((self.status == "unbroken") & (self.rows.target != self.rows.label)).sum())
        if audit is None or unbroken_count == 0:
            return None
        unaudited_share = max(unbroken_count - audit.tried, 0) / self.samples
        rate = compute_upper_bound(audit.doubts, audit.tried, 1 - 0.05 / AUDIT_ROUNDS)
        return AuditBound(audit.tried, audit.doubts, rate * unaudited_share)

    @property
    def is_reliable(self) -> bool:
        """False if a check of the search failed, or if it fell back to queries or labels and left samples unbroken."""
        return describe_unreliability(self) is None

    @property
    def summary(self) -> Summary:
        return Summary.of(self)

    def to_dict(self) -> dict[str, Any]:
        """The figures and settings as strict JSON values, with None for what is not finite."""
        return as_dict(self)

    def to_csv(self) -> str:
        """A table with one line for each sample."""
        return as_csv(self)

    def __repr__(self) -> str:
        return str(self.summary)

    def _repr_html_(self) -> str:
        return self.summary.html()
