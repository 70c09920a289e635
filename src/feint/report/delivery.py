"""What `feint fit` hands over: the defense's file, its figures, and a detector's page."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from feint import defenses
from feint.core import atomic
from feint.core.errors import InputError
from feint.core.text import printable
from feint.defenses.detectors.base import Calibrated
from feint.defenses.fitted import Fitted
from feint.report.roc import roc_page


@dataclass(frozen=True)
class Delivery:
    defense: Fitted
    file: Path

    @classmethod
    def of(cls, spec: str, file: Path) -> Self:
        """For a defense that has yet to be fitted. It refuses at once what could not be written at the end."""
        defense = defenses.parse(spec)
        if not isinstance(defense, Fitted):
            names = ", ".join(name for name, kind in defenses.methods().items() if issubclass(kind, Fitted))
            raise InputError(f"{defense.name} needs no fitting: give it to --defense as it is. These do: {names}.")
        delivery = cls(defense, file)
        for path in filter(None, (file, delivery.page)):
            if path.exists():
                raise InputError(f"{path} exists. Remove it, or give another --out.")
        folder = next(parent for parent in file.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            raise OSError(errno.EACCES, "not a folder that can be written to", str(folder))
        return delivery

    @property
    def page(self) -> Path | None:
        """Where the ROC curve goes, if there is one."""
        return self.file.parent / f"{self.file.stem}-roc.html" if isinstance(self.defense, Calibrated) else None

    def write(self) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.defense.save(self.file)
        if self.page is not None and isinstance(self.defense, Calibrated):
            atomic.write_text(self.page, roc_page(self.defense))

    def to_dict(self) -> dict[str, Any]:
        named = {"defense": self.defense.name, "settings": self.defense.settings, "file": str(self.file)}
        if not isinstance(self.defense, Calibrated):
            return named
        return named | {"layers": self.defense.layers, "page": str(self.page)} | self.defense.calibration.to_dict()

    def __str__(self) -> str:
        lines = [f"{self.defense.name}({self.defense.extra_repr()}) is in {self.file}"]
        if isinstance(self.defense, Calibrated):
            lines += [f"  {line}" for line in str(self.defense.calibration).splitlines()]
            lines.append(f"The ROC curve is in {self.page}")
        return "\n".join(map(printable, lines))
