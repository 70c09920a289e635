"""Examples as a COCO data set."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from feint.core.threat import Bounds
from feint.io.png import as_image, file_names
from feint.io.scenes.album import Album


def write_coco(folder: Path, album: Album, examples: Iterable[Tensor], bounds: Bounds) -> None:
    """A PNG file for each image, and `annotations.json` with what is truly in them."""
    images, annotations = list[Any](), list[Any]()
    for row, (name, x) in enumerate(zip(file_names(album.index, album.names), examples, strict=True)):
        as_image(x, bounds).save(folder / name)
        key, (height, width) = album.image_id(row), x.shape[1:]
        images.append({"id": key, "file_name": name, "height": height, "width": width})
        for entry in album.annotations(row, (height, width)):
            annotations.append(entry | {"id": len(annotations) + 1, "image_id": key})
    content = {"info": {}, "images": images, "annotations": annotations, "categories": album.categories()}
    (folder / "annotations.json").write_text(json.dumps(content) + "\n")
