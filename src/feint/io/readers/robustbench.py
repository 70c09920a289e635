"""The samples of RobustBench's leaderboards, in its order: `robustbench:DATASET[:DIRECTORY]`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from feint.core.errors import InputError
from feint.io.card import Framing
from feint.io.extras import fetching
from feint.io.models.robustbench import FRAMINGS, find_package_directory
from feint.io.paths import at_home
from feint.io.readers.arrays import labelled
from feint.io.readers.decoded import Decoded
from feint.io.readers.hubs import torchvision_sources
from feint.io.readers.images import frame_image, image_sources, open_image
from feint.io.source import Source, unread


def open_leaderboard_sources(spec: str, framing: Framing | None) -> Iterator[Source]:
    """All the test images of CIFAR-10 or CIFAR-100, or the 5,000 validation images of ImageNet that it lists."""
    dataset, _, directory = spec.partition(":")
    match dataset.lower().replace("-", ""), directory:
        case ("cifar10" | "cifar100") as name, _:
            sources = torchvision_sources(name.upper(), framing, at_home(directory) if directory else None)
        case "imagenet", _ if directory:
            sources = _open_imagenet(at_home(directory), framing or FRAMINGS["Res256Crop224"])
        case _:
            raise InputError(
                f"There is no data set robustbench:{spec}. Give robustbench:cifar10, robustbench:cifar100, or "
                "robustbench:imagenet:DIRECTORY with the validation images in class directories."
            )
    return (replace(source, is_shuffled=True) for source in sources)


def _open_imagenet(directory: Path, framing: Framing) -> Iterator[Source]:
    root = directory / "val" if (directory / "val").is_dir() else directory
    lists = find_package_directory() / "helper_files"
    with fetching("RobustBench's list of ImageNet samples", "Install robustbench again."):
        names = (lists / "imagenet_test_image_ids.txt").read_text().split()
        class_indices = json.loads((lists / "imagenet_class_to_id_map.json").read_bytes())
        labels = np.array([class_indices[name.partition("/")[0]] for name in names])

    def read_image(index: int) -> Image.Image:
        # As in RobustBench's loader, EXIF orientation is ignored and every image is resized.
        return frame_image(open_image(root / names[index], upright=False).convert("RGB"), framing, names[index])

    notes = ("The samples are those of RobustBench's ImageNet leaderboard.",)
    source = labelled(Source(len(names), unread, names=names, origin=str(root), notes=notes), labels)
    return (replace(variant, read=Decoded(variant.read)) for variant in image_sources(source, read_image, framing))
