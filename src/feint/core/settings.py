"""What a job was asked to do, and on what."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Settings:
    """The arguments of a job, as JSON values."""

    model: str | None
    """The model as the command line names it, or None for an object that came from Python."""
    data: str | None
    weights: str | None
    bounds: list[float]
    mean: list[float] | None
    std: list[float] | None
    device: str
    limit: int | None
    seed: int
    effort: str | None = None
    protocol: str | None = None
    """The version of the search behind `evaluate`."""
    suite: str | None = None
    """The published protocol that ran in place of that search."""
    attack: str | None = None
    parameters: dict[str, Any] | None = None
    """The attack's hyperparameters."""
    target: Any = None
    """A class or a phrase to aim for, or one for each sample."""
    proof: str | None = None
    """The tightest bounds that were asked for. With none, only those that pay for themselves ran."""
    prove: float | None = None
    """The seconds of branch and bound for each undecided sample."""
    smoothing: dict[str, Any] | None = None
    """`sigma`, `draws` and `alpha`, where the run is about the smoothed classifier."""
    defenses: list[str] | None = None
    """Those put in front of the model by name or file."""
    surrogates: list[str] | None = None
    """The names of the models that the examples were made on, if not on the model itself."""
    surrogate_fingerprint: str | None = None
    """Their digest, in a stored run."""
    label: str | None = None
    """The column of the labels, where the user named it."""
    text: str | None = None
    """The column of the text, likewise."""
    given: dict[str, Any] | None = None
    """For the kinds other than arrays, the `bounds` and the `target` as the user gave them: None if they did not."""
    weights_key: str | None = None
    output_key: int | str | None = None
    resize: int | list[int] | None = None
    crop: int | list[int] | None = None
    arithmetic: str | None = None
    """`float32`, `float64` or `real`: what the certificates cover. If set, the model ran in IEEE arithmetic."""


@dataclass(frozen=True)
class Subject:
    """What a reader of the result needs to know about the model and the data."""

    name: str
    classes: int
    labelled: bool
    """False where the model's own predictions stood in for labels."""
    class_names: Sequence[str] | None = None
    sample_names: Sequence[str] | None = None
    reject: int | None = None
    """The answer with which the model declines an input, if it can."""
    kind: str = "arrays"
    """The name of its kind in `core.kinds`."""
    details: dict[str, Any] | None = None
    """What else that kind needs to read the result, as JSON values."""
    output: str | None = None
    """A sentence on how the model's output was read."""
    preprocessing: str | None = None
    """A sentence on the steps between the data and the model."""

    def class_name(self, number: int) -> str:
        if number < 0:
            return "no answer"
        if number == self.reject:
            return "rejected"
        return self.class_names[number] if self.class_names and number < len(self.class_names) else str(number)
