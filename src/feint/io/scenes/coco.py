"""A COCO file and its images."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from torch import Tensor

from feint.core.boxes import Objects
from feint.core.errors import InputError, brief
from feint.core.process_lock import lock_process_state
from feint.core.segments import VOID
from feint.core.text import printable
from feint.io.extras import require
from feint.io.prepare import choose
from feint.io.readers.images import open_image
from feint.io.scenes.album import Album
from feint.io.scenes.categories import background, numbering
from feint.io.scenes.memory import annotated

_MOST_NAMED = 1 << 16


class Coco(Album):
    def __init__(self, path: Path, limit: int | None, seed: int) -> None:
        self.origin = str(path)
        with self._reading("It needs lists of images, annotations and categories"):
            content = json.loads(path.read_bytes())
            # COCO's own scoring breaks ties in this order.
            images = sorted(content["images"], key=lambda image: image["id"])
            if len({image["id"] for image in images}) < len(images):
                raise ValueError("two images have one id")
            self.index = choose(len(images), self.origin, limit, seed)
            self._images = [images[position] for position in self.index.tolist()]
            self.names = [image["file_name"].replace("\\", "/") for image in self._images]
            self._categories = content["categories"]
            named = {int(category["id"]): str(category["name"]) for category in self._categories}
            entries = defaultdict(list)
            for entry in content["annotations"]:
                entries[entry["image_id"]].append(entry)
            if strays := entries.keys() - {image["id"] for image in images}:
                self.notes = [f"The annotations of {len(strays):,} images that the file does not list were left out."]
            self._entries = [entries[image["id"]] for image in self._images]
            used = {int(entry["category_id"]) for image in images for entry in entries[image["id"]]}
            if unnamed := used - named.keys():
                raise ValueError(f"no category has the id {min(unnamed)}")
        self._used = {key: named[key] for key in sorted(used)}
        self._files = _locate(path, self.names)
        self._numbers: dict[int, int] = {}
        self._background = VOID

    def image(self, row: int) -> Tensor:
        entry, image = self._images[row], open_image(self._files[row])
        with self._reading("An image's width and height are whole numbers"):
            stated = int(entry.get("width") or image.width), int(entry.get("height") or image.height)
        if stated != image.size:
            # Some annotation tools ignore the EXIF orientation.
            image = open_image(self._files[row], upright=False)
        if stated != image.size:
            raise InputError(
                f"{self._files[row]} is {image.width} by {image.height} pixels, and its annotations are for "
                f"{stated[0]} by {stated[1]}. Give the image that was annotated."
            )
        return self.pixels(image, row)

    def bind(self, names: Sequence[str] | None, classes: int | None) -> Sequence[str] | None:
        self._numbers, notes = numbering(self._used, names, classes)
        if classes is not None:
            rest = background(names)
            self._background = VOID if rest is None or rest in self._numbers.values() else rest
            fate = "are not scored" if self._background == VOID else f"count as class {rest}, the background"
            notes.append(f"Pixels outside every annotation {fate}.")
        self.notes = [*self.notes, *notes]
        own = {int(category["id"]): str(category["name"]) for category in self._categories}
        own = {0: "background"} | own if self._background == 0 else own
        return names or [own.get(key, str(key)) for key in range(min(max(own, default=0) + 1, _MOST_NAMED))]

    def objects(self, row: int) -> Objects:
        with self._reading(f"Each annotation of {self.describe(row)} needs a bbox: left, top, width and height"):
            boxes, labels, crowd = annotated(self._entries[row])
            if len(boxes) != len(labels) or not np.isfinite(boxes).all() or (boxes[:, 2:] < boxes[:, :2]).any():
                raise ValueError("a bbox is not four numbers, or has a negative size")
        kept = np.isin(labels, list(self._numbers))
        return Objects.of(boxes[kept], [self._numbers[key] for key in labels[kept].tolist()], crowd[kept])

    def mask(self, row: int, size: Sequence[int]) -> np.ndarray:
        coder, mask = require("pycocotools.mask", "scenes"), np.full(size, self._background, np.int64)
        with self._reading(f"Each annotation of {self.describe(row)} needs a segmentation: polygons or RLE"):
            regions = [(_runs(coder, entry["segmentation"], *size), entry) for entry in self._entries[row]]
            # Where regions overlap, the smaller is taken to be in front.
            for runs, entry in sorted(regions, key=lambda region: -int(coder.area(region[0]))):
                with lock_process_state(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    mask[coder.decode(runs) > 0] = self._numbers.get(int(entry["category_id"]), VOID)
        return mask

    def annotations(self, row: int, size: Sequence[int]) -> list[dict[str, Any]]:
        return self._entries[row]

    def categories(self) -> list[dict[str, Any]]:
        return self._categories

    def image_id(self, row: int) -> Any:
        return self._images[row]["id"]

    @contextmanager
    def _reading(self, remedy: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(f"Cannot read {self.origin} as COCO data ({brief(error)}).\n{remedy}.") from None


def _runs(coder: Any, shape: Any, height: int, width: int) -> Any:
    """A segmentation in compressed RLE. It is checked first, since the decoder trusts what it is given."""
    if isinstance(shape, dict):
        if list(shape["size"]) != [height, width]:
            raise ValueError(f"an RLE is sized {shape['size']}, and its image {[height, width]}")
        counts = _unpacked(shape["counts"]) if isinstance(shape["counts"], str) else shape["counts"]
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError("the counts of an RLE do not add up to its size")
        return coder.frPyObjects(shape | {"counts": counts}, height, width)
    if not shape:
        raise ValueError("a segmentation is empty")
    polygons = [np.asarray(points, float).reshape(-1, 2) for points in shape]
    if not all((np.abs(points) <= 4 * max(height, width)).all() for points in polygons):
        raise ValueError("a polygon lies far outside its image")
    # The decoder would take two points for a box.
    outlines = [points.ravel().tolist() for points in polygons if len(points) > 2] or [[0.0] * 6]
    return coder.merge(coder.frPyObjects(outlines, height, width))


def _unpacked(text: str) -> list[int]:
    """The counts of a compressed RLE. pycocotools does not give them, and fills out too few with stray memory."""
    counts, value, shift = list[int](), 0, 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if shift > 64:
            raise ValueError("a count of an RLE is too long")
        if not code & 32:
            signed = value - (1 << shift) * bool(code & 16)
            counts.append(signed + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _locate(path: Path, names: Sequence[str]) -> list[Path]:
    """The images' files, in the layouts of COCO itself and of the usual annotation tools."""
    here, split = path.parent, path.stem.rpartition("_")[2]
    tops = [here, here.resolve().parent] if here.resolve().name.lower().startswith("annotation") else [here]
    usual = [top / inner for inner in (split, f"images/{split}", "", "images", "data") for top in tops]
    others = [folder for top in tops for folder in sorted(top.iterdir()) if folder.is_dir()]
    for spelled in (names, [PurePosixPath(name).name for name in names]):
        roots = [root for root in usual if (root / spelled[0]).is_file()][:1]
        roots = roots or [root for root in others if (root / spelled[0]).is_file()]
        if len(roots) > 1:
            raise InputError(f"{printable(names[0])} is in {roots[0]} and in {roots[1]}. Move {path.name} into one.")
        if roots:
            return [roots[0] / name for name in spelled]
    raise InputError(
        f"Cannot find {printable(names[0])}, which {path} lists. Put the images beside it, or in a folder beside it."
    )
