"""Labels as people write them, turned into the model's class numbers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from feint.core.errors import InputError
from feint.core.model import Model
from feint.io.card import card_of
from feint.io.classes import look_up
from feint.io.source import Source


@dataclass(frozen=True)
class Labels:
    """The class of each chosen sample."""

    numbers: np.ndarray
    class_names: list[str] | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, source: Source, index: np.ndarray) -> Self | None:
        """The labels in the source's own numbering."""
        if source.labels is None:
            return None
        values = source.labels(index).reshape(len(index), -1)
        if not values.size:
            raise InputError(f"The labels of {source.origin} are empty. Give each sample one class.")
        try:
            values = values.astype(np.float64, copy=False)
        except TypeError, ValueError:
            raise InputError(f"The labels of {source.origin} must be class numbers or names.") from None
        if values.shape[1] > 1:
            good = (values >= 0).all(1) & (abs(values.sum(1) - 1) < 0.02)
            good &= (values == values.max(1, keepdims=True)).sum(1) == 1
            numbers = values.argmax(1)
        else:
            numbers = values[:, 0]
            good = (numbers >= 0) & (numbers < 2**31) & (numbers == numbers.round())
        if not good.all():
            row = int(good.argmin())
            shown = np.array2string(values[row].squeeze(), threshold=10, max_line_width=200)
            raise InputError(
                f"The label of {source.describe(index[row])} is {shown.removesuffix('.')}. "
                "Give each sample one class: a whole number from 0 up, or a one-hot row.\n"
                "For regression or several labels a sample, give a criterion."
            )
        return cls(numbers.astype(np.int64))

    def for_model(self, model: Model, source: Source, index: np.ndarray) -> Self:
        """The labels in the numbering of a bound model."""
        labels = self._renumbered(model, source)
        wrong = (labels.numbers < 0) | (labels.numbers >= model.classes)
        if model.output != "labels" and wrong.any():
            row = int(wrong.argmax())
            from_one = labels.numbers.min() >= 1 and labels.numbers.max() == model.classes
            raise InputError(
                f"The label of {source.describe(index[row])} is {labels.numbers[row]}, "
                f"but the model's classes run from 0 to {model.classes - 1}. "
                + ("The labels seem to count from 1: subtract 1." if from_one else "Is this its data set?")
            )
        return labels

    def _renumbered(self, model: Model, source: Source) -> Self:
        if source.numbering == "nips":
            # The competition's own models have a background class in front.
            if model.classes == 1001:
                return self
            note = "The NIPS 2017 labels count from 1, so 1 was subtracted."
            return replace(self, numbers=self.numbers - 1, notes=(note,))
        if source.classes is None:
            return self
        names = list(source.classes)
        complete = len(names) == model.classes
        # One line too many or too few would shift the classes after it.
        if source.numbering == "list" and not complete and model.output != "labels":
            raise InputError(
                f"classes.txt in {source.origin} lists {len(names)} classes, from {names[0]!r}, and the model has "
                f"{model.classes}. List all the model's classes in order, one a line, with no heading."
            )
        if source.numbering in ("model", "list"):
            return replace(self, class_names=names if complete else None)
        by_index = source.numbering == "alphabet" or not complete
        table = look_up(names, card_of(model).class_names, model.classes, by_index)
        if table is not None:
            called = dict(zip(table, names, strict=True))
            return replace(
                self,
                numbers=np.array(table)[self.numbers],
                class_names=[called.get(number, str(number)) for number in range(model.classes)],
            )
        if source.numbering == "publisher":
            return replace(self, class_names=names if complete else None)
        if not complete:
            raise InputError(
                f"There are {len(names)} class names in {source.origin}, such as {names[0]!r}, and the model "
                f"has {model.classes} classes, so their numbers are unknown.\nUse class numbers in place of "
                "names, or list all the model's classes in order, one a line, in classes.txt in the folder."
            )
        note = f"Classes were numbered in the sorted order of their names, from {names[0]!r} as 0."
        return replace(self, class_names=names, notes=(note,))
