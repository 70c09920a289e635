"""From a COCO file's categories to a model's classes."""

import re
from collections.abc import Mapping, Sequence

from feint.core.errors import InputError

# Pascal VOC's names, which many models that were trained on COCO go by.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_BACKGROUNDS = ("background", "unlabeled", "unlabelled")
_PLACEHOLDER_NAME = re.compile(r"(LABEL_)?\d+")
"""The class names that Transformers generates for a model that has none."""
_REMEDY = "Name the categories as the model does, or give the module a list called class_names."


def numbering(
    categories: Mapping[int, str], names: Sequence[str] | None, classes: int | None
) -> tuple[dict[int, int], list[str]]:
    """The model's class for each category that it has, and what to tell the user.

    Names decide where the model has some, since published models count classes in several ways.
    """
    known = {_plain(name): number for number, name in reversed(list(enumerate(names or ())))}
    numbers = {key: known[_plain(name)] for key, name in categories.items() if _plain(name) in known}
    if numbers:
        lacking = [name for key, name in categories.items() if key not in numbers]
        listed = ", ".join(lacking[:8]) + f" and {len(lacking) - 8} more" * (len(lacking) > 8)
        return numbers, [f"The model has no class called {listed}. Those annotations were left out."] * bool(lacking)
    if categories and not all(_PLACEHOLDER_NAME.fullmatch(name) for name in names or ()):
        raise InputError(
            f"No category of the data, such as {next(iter(categories.values()))!r}, is named as a class of the model, "
            f"such as {(names or [''])[-1]!r}.\n{_REMEDY}"
        )
    classes = classes or (len(names) if names else None)
    if classes is not None and (beyond := [key for key in categories if not 0 <= key < classes]):
        raise InputError(
            f"The data has the category {categories[beyond[0]]!r} with the id {beyond[0]}, and the model has {classes} "
            f"classes.\n{_REMEDY}"
        )
    return {key: key for key in categories}, []


def background(names: Sequence[str] | None) -> int | None:
    """A segmenter's class for what is no object, if it has one."""
    if names is None:
        return 0
    return next((number for number, name in enumerate(names) if _plain(name) in _BACKGROUNDS), None)


def _plain(name: str) -> str:
    plain = re.sub(r"[\s_-]+", "", name).casefold()
    return _SYNONYMS.get(plain, plain)
