"""The format of a stored run."""

import json
import os
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from feint.core import atomic
from feint.core.cost import Cost
from feint.core.errors import InputError
from feint.core.gallery import Exhibit
from feint.core.kinds import ARRAYS, kind_named
from feint.core.result import Check, Cutoff, Result, Rows
from feint.core.settings import Settings, Subject
from feint.core.threats.entries import as_entry, from_entry
from feint.evaluation.evaluator import PROTOCOL
from feint.evaluation.job import Part, Plan, Tuning, select_examples
from feint.evaluation.runs.examples import ExampleFile, ExampleShards, packed, reading, require_regular_file, unpacked
from feint.evaluation.runs.validation import validate_fields, validate_layout, validate_manifest, validate_rows
from feint.evaluation.sharding import ShardLayout
from feint.io.paths import at_home

FORMAT = 4
MANIFEST = "run.json"
_FIRST_SHUFFLED_FORMAT = 4
_LAYOUT = "layout.npz"
_CUTOFF = "cutoff.json"
_PARAMETERS = "parameters"


@dataclass(frozen=True)
class Folder:
    """A run on disk, with what `run.json` says of it. That file is written first and never changes."""

    path: Path
    plan: Plan
    fingerprints: dict[str, str]
    """Of the `model` and the `data`."""
    versions: dict[str, str]
    tuning: Tuning
    shards: int
    """The number of shards as first planned. From format 4 on, the layout file has the current ones."""
    dtype: str
    """Of the examples of a classifier of arrays."""
    directory: str
    """Where the job was started, relative to the folder: the paths in the settings start there."""
    format: int = FORMAT

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> Self:
        path = at_home(location).absolute()
        try:
            (path / MANIFEST).stat()  # `is_file` would take a folder that may not be read for one with no run
        except FileNotFoundError, NotADirectoryError:
            raise InputError(f"There is no run in {location}. Name a folder that was written with --out.") from None
        with reading(path / MANIFEST):
            manifest = json.loads(require_regular_file(path / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise InputError(
                    f"The run in {location} has format {manifest['format']}, and this version of feint reads "
                    f"up to {FORMAT}. Upgrade feint."
                )
            plan = Plan(
                [from_entry(entry) for entry in manifest["threats"]],
                Settings(**manifest["settings"]),
                Subject(**manifest["subject"]),
                manifest["command"],
                manifest["notes"],
            )
            kind_named(plan.subject.kind)
            stored = {field.name: manifest[field.name] for field in fields(cls)[2:]}
            validate_fields(run := cls(path, plan, **stored), list(stored))
            validate_manifest(plan, run.fingerprints, run.shards, run.dtype, run.tuning)
            return run

    def create(self) -> None:
        manifest: dict[str, Any] = {"format": self.format}
        manifest |= {field.name: getattr(self, field.name) for field in fields(self)[2:]}
        manifest |= asdict(self.plan)
        manifest["threats"] = [as_entry(threat) for threat in self.plan.threats]
        atomic.write_text(self.path / MANIFEST, json.dumps(manifest, indent=1, allow_nan=False) + "\n")

    @property
    def is_shuffled(self) -> bool:
        """Whether the shards are random subsets of the data, and not consecutive spans."""
        return self.format >= _FIRST_SHUFFLED_FORMAT

    def open_examples(self, layout: ShardLayout) -> ExampleFile | ExampleShards:
        if self.plan.subject.kind != ARRAYS:
            return ExampleShards(self.path / "examples", layout)
        return ExampleFile(self.path / "adversarial.npy", layout, self.dtype)

    def list_completed(self) -> set[int]:
        return {int(path.stem) for path in (self.path / "shards").glob("*.npz") if path.stem.isdecimal()}

    def write_layout(self, layout: ShardLayout) -> None:
        spans = [(number, span.start, span.stop) for number, span in layout.spans.items()]
        with atomic.writing(self.path / _LAYOUT) as file:
            np.savez(file, index=layout.index, permutation=layout.permutation, spans=spans, is_ramped=layout.is_ramped)

    def read_layout(self, index: np.ndarray | None = None) -> ShardLayout:
        """An unfinished run of formats 1 to 3 needs `index`, the source positions of the job's samples."""
        if not self.is_shuffled:
            if index is None:
                index = np.concatenate([self._read_index(number) for number in range(self.shards)])
            if self.shards > len(index) or max(self.list_completed(), default=0) >= self.shards:
                raise InputError(f"{self.path / MANIFEST} is damaged: the run does not have {self.shards} shards.")
            return ShardLayout.split_in_order(index, self.shards)
        with reading(self.path / _LAYOUT), np.load(self.path / _LAYOUT, allow_pickle=False) as arrays:
            spans = {number: range(start, stop) for number, start, stop in arrays["spans"].tolist()}
            layout = ShardLayout(arrays["index"], arrays["permutation"], spans, bool(arrays["is_ramped"]))
            validate_layout(layout)
            return layout

    def is_planned(self) -> bool:
        """False for a run that was interrupted before it wrote its layout."""
        return not self.is_shuffled or (self.path / _LAYOUT).exists() or bool(self.list_completed())

    def write_cutoff(self, limit: str | None) -> None:
        """Record the limit that ended the run early, or with None that none did."""
        if limit is None:
            (self.path / _CUTOFF).unlink(missing_ok=True)
        else:
            atomic.write_text(self.path / _CUTOFF, json.dumps({"limit": limit}) + "\n")

    def describe_protocol_conflict(self) -> str | None:
        """Return why this version cannot continue the run's search, or None if it can."""
        protocol = self.plan.settings.protocol
        if protocol in (None, PROTOCOL):
            return None
        return (
            f"Its search has protocol {protocol}, and this version of feint has protocol {PROTOCOL}. Its files are "
            f"unchanged: use feint {self.versions.get('feint')} to continue it, or choose another --out."
        )

    def shard(self, number: int) -> Path:
        return self.path / "shards" / f"{number:05}.npz"

    def write(self, number: int, part: Part) -> None:
        """Commit a shard, whose examples must be on the disk already."""
        facts = {
            "cost": asdict(part.cost),
            "seconds": part.seconds,
            "checks": [asdict(check) for check in part.checks],
            "notes": part.notes,
            "exception": part.exception,
            "gallery": [exhibit.row for exhibit in part.gallery],
            "gallery_labels": [exhibit.label for exhibit in part.gallery],
        }
        columns: dict[str, Any] = {f"{_PARAMETERS}{member}": table for member, table in part.parameters.items()}
        columns |= {name: column for name, column in vars(part.rows).items() if name != "record"}
        if self.plan.subject.kind == ARRAYS:
            columns["gallery"] = np.array([torch.stack([e.clean, e.adversarial]).float().numpy() for e in part.gallery])
        else:
            columns |= packed([x for exhibit in part.gallery for x in (exhibit.clean, exhibit.adversarial)])
            facts["records"] = part.rows.record.tolist()
        self.shard(number).parent.mkdir(exist_ok=True)
        with atomic.writing(self.shard(number)) as file:
            np.savez_compressed(file, facts=json.dumps(facts, default=lambda number: number.item()), **columns)

    def read(self, number: int) -> Part:
        with reading(self.shard(number)), np.load(self.shard(number), allow_pickle=False) as arrays:
            facts = json.loads(arrays["facts"].item())
            columns = {column.name: arrays[column.name] for column in fields(Rows) if column.name in arrays}
            ends = (
                unpacked(arrays)
                if "records" in facts
                else [x for pair in torch.tensor(arrays["gallery"]) for x in pair]
            )
            shown = zip(facts["gallery"], facts["gallery_labels"], ends[::2], ends[1::2], strict=True)
            return Part(
                Rows(**columns, record=np.array(facts.get("records"), object)),
                Cost(**facts["cost"]),
                facts["seconds"],
                [Check(**check) for check in facts["checks"]],
                facts["notes"],
                [Exhibit(*exhibit) for exhibit in shown],
                exception=facts.get("exception"),
            )

    def parameters(self, number: int) -> dict[int, np.ndarray]:
        """A shard's `Shard.parameters`, which `read` leaves on the disk: they may be as large as the examples."""
        with reading(self.shard(number)), np.load(self.shard(number), allow_pickle=False) as arrays:
            return {int(name.removeprefix(_PARAMETERS)): arrays[name] for name in arrays if _PARAMETERS in name}

    def result(self) -> Result:
        """The result of a finished run, or of the completed random subset of one that a limit ended."""
        completed = self.list_completed()
        layout = self.read_layout() if self.is_shuffled and self.is_planned() else None
        numbers = range(self.shards) if layout is None else layout.spans
        cutoff = None
        if not all(number in completed for number in numbers):
            if layout is None or not (self.path / _CUTOFF).exists() or not layout.find_prefix(completed):
                raise InputError(
                    f"The run in {self.path} is unfinished, with {len(completed)} of {len(numbers)} shards. "
                    + (self.describe_protocol_conflict() or "Repeat its command to resume it.")
                )
            with reading(self.path / _CUTOFF):
                cutoff = Cutoff(
                    str(json.loads(require_regular_file(self.path / _CUTOFF).read_bytes())["limit"]), len(layout.index)
                )
        layout = layout or self.read_layout()
        prefix, examples = layout.find_prefix(completed), self.open_examples(layout)
        rows = layout.collect_rows(prefix)
        with reading(self.path):
            result = self.plan.result(map(self.read, prefix), rows, cutoff)
            validate_rows(result.rows, self.plan, layout.index[np.sort(rows)])
            result.to_dict()  # fails where the manifest's settings do not fit the shards
        if cutoff is None:
            result.examples = examples.map
        elif isinstance(examples, ExampleShards):
            result.examples = partial(examples.read_rows, np.sort(rows))
        else:
            result.examples = partial(select_examples, examples.map, np.sort(rows))
        return result

    def _read_index(self, number: int) -> np.ndarray:
        with reading(self.shard(number)), np.load(self.shard(number), allow_pickle=False) as arrays:
            return arrays["index"]


def load(run: str | os.PathLike[str]) -> Result:
    """Read back the result in a folder that was written with `out=`. It needs neither model nor data."""
    return Folder.open(run).result()
