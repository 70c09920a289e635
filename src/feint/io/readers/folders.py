"""Folders of images: with a label CSV, with a folder for each class, or with no labels."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from feint.core.errors import InputError
from feint.io.card import Framing
from feint.io.classes import match
from feint.io.readers.arrays import labelled
from feint.io.readers.decoded import Decoded
from feint.io.readers.delimited import read_lines
from feint.io.readers.images import SUFFIXES, image_sources, open_image
from feint.io.readers.table import read_table
from feint.io.source import TEXT_THREATS, Source, unread

_IF_TEXT = f"If it holds texts, {TEXT_THREATS}."
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_NO_CLASS = {"images", "image", "img", "imgs", "data"}
_CLASS_LIST = "classes.txt"

_MANIFESTS = ("run.json", "training.json", "tournament.json", "study.json")


def folder_sources(path: Path, framing: Framing | None) -> Iterator[Source]:
    """`path` is a folder, a label CSV in one, or a single image."""
    folder = path if path.is_dir() else path.parent
    if path.is_file() and path.suffix.lower() in SUFFIXES:
        source = _source(folder, [path.name], None)
    else:
        source = _listed(_survey(folder, None if path.is_dir() else path), folder)
    names = source.names or []
    ways = image_sources(source, lambda position: open_image(folder / names[position]), framing)
    return (replace(way, read=Decoded(way.read)) for way in ways)


def _survey(folder: Path, table: Path | None) -> Source:
    files = sorted(_walk(folder))
    images = [name for name in files if Path(name).suffix.lower() in SUFFIXES]
    if not images and table:
        raise InputError(f"There are no images beside {table} for it to label.\n{_IF_TEXT}")
    if not images:
        raise InputError(f"There are no images in {folder}. Give a folder of PNG or JPEG files, or a data file.")
    # target_class.csv holds the classes to aim for in the NIPS 2017 protocol, not the true ones.
    tables = [name for name in files if "/" not in name and name.lower().endswith((".csv", ".tsv"))]
    tables = [table.name] if table else [name for name in tables if name != "target_class.csv"]
    found = {name: rows for name in tables if (rows := read_table(folder / name, images))}
    if len(found) > 1:
        raise InputError(f"{folder} has several label files: {', '.join(found)}. Give the path of one.")
    if found:
        name, rows = found.popitem()
        source = _source(folder, rows.images, rows.labels)
        source = replace(source, numbering="nips") if rows.from_nips else source
        return _noting(source, len(images) - source.count, f"images that {name} does not list")
    source = _by_class(folder, images)
    if tables and (table or source.labels is None):
        raise InputError(
            f"{folder / tables[0]} names none of the images beside it. "
            "Give it the columns filename and label, or move it away." + f"\n{_IF_TEXT}" * bool(table)
        )
    unused = len(files) - source.count - len(tables) - (_CLASS_LIST in files)
    return _noting(source, unused, "files that are not images" + " in a class folder" * bool(source.labels))


def _by_class(folder: Path, images: list[str]) -> Source:
    inside = [name for name in images if "/" in name]
    owners = [name.partition("/")[0] for name in inside]
    used = set(owners)
    if splits := sorted(owner for owner in used if owner.lower() in _SPLITS):
        choices = " or ".join(str(folder / split) for split in splits)
        raise InputError(f"{folder} holds splits, not classes. Name one: {choices}.")
    if len(used) < 2 and (len(inside) < len(images) or owners[0].lower() in _NO_CLASS):
        return _source(folder, images, None)
    # An empty folder keeps its place in the order.
    classes = sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and _is_data(entry))
    if all(owner.isdecimal() for owner in used):
        classes = sorted(used)
    numbers = np.searchsorted(classes, owners)
    return replace(_source(folder, inside, numbers), classes=classes, numbering="alphabet")


def _listed(source: Source, folder: Path) -> Source:
    """Number named classes, or name numbered ones, as the folder's classes.txt does, if it has one."""
    path = folder / _CLASS_LIST
    if source.labels is None or not path.is_file():
        return source
    known = [line.strip() for line in read_lines(path) if line.strip()]
    if source.classes is None:
        return replace(source, classes=known)
    numbers, numbering = match(source.classes, known), "list"
    if numbers is None and all(name.isdecimal() for name in source.classes):
        numbers, numbering = [int(name) for name in source.classes], "model"
    if numbers is None:
        unknown = next(name for name in source.classes if match([name], known) is None)
        raise InputError(f"{path} does not list the class {unknown!r}. Add it in its place.")
    labels = np.array(numbers)[source.labels(np.arange(source.count))]
    return replace(labelled(source, labels), classes=known, numbering=numbering)


def _source(folder: Path, images: list[str], labels: np.ndarray | None) -> Source:
    return labelled(Source(len(images), unread, names=images, origin=str(folder)), labels)


def _noting(source: Source, count: int, what: str) -> Source:
    return replace(source, notes=(f"Left out {what}: {count}.",)) if count else source


def _walk(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename} ({error.strerror}). Make it readable or remove it.")

    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if _is_data(Path(root, name))]
        inner = Path(root).relative_to(folder)
        yield from ((inner / name).as_posix() for name in files if _visible(name))


def _is_data(folder: Path) -> bool:
    """A run that was stored among the images must not become a class, or its examples samples."""
    return _visible(folder.name) and not any(os.access(folder / name, os.F_OK) for name in _MANIFESTS)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")
