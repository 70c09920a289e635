"""What a model's publisher says about its inputs and classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from feint.core.model import Model

Size = tuple[int, int]


@dataclass(frozen=True)
class Framing:
    """How an image of any size becomes one of `size`, as (height, width): a resize, then a central crop."""

    size: Size
    resize: int | Size | None = None
    """The length of the shorter side, or an exact size. By default, just enough to cover the crop."""
    interpolation: str = "bicubic"

    def resized(self, height: int, width: int) -> Size:
        if isinstance(self.resize, tuple):
            return self.resize
        rows, columns = self.size if self.resize is None else (self.resize, self.resize)
        if rows * width >= columns * height:
            return rows, width * rows // height
        return height * columns // width, columns

    def corner(self, height: int, width: int) -> Size:
        """The top and left of the crop in a resized image. They are negative where the crop pads it."""
        top, left = (height - self.size[0]) / 2, (width - self.size[1]) / 2
        return round(top) if top > 0 else int(top), round(left) if left > 0 else int(left)

    def describe(self) -> str:
        resize = self.resize or self.size
        target = f"a shorter side of {resize}" if isinstance(resize, int) else "{} by {}".format(*resize)
        target = target if self.resize else f"cover {target}"
        crop = "" if self.resize == self.size else ", central crop to {} by {}".format(*self.size)
        return f"{self.interpolation} resize to {target}{crop}"


class FloorFraming(Framing):
    """A framing whose crop starts at an offset that is rounded down, as in transformers."""

    def corner(self, height: int, width: int) -> Size:
        return int((height - self.size[0]) / 2), int((width - self.size[1]) / 2)


class CropFraming(Framing):
    """A central crop with no resize. A smaller image is padded with black."""

    def resized(self, height: int, width: int) -> Size:
        return height, width

    def describe(self) -> str:
        return "central crop to {} by {}".format(*self.size)


class FloorCropFraming(CropFraming, FloorFraming):
    """A central crop with no resize, as in transformers."""


@dataclass(frozen=True)
class Card:
    framing: Framing | None = None
    class_names: Sequence[str] | None = None
    notes: Sequence[str] = ()
    """What the loader decided that the user should know."""


@dataclass(eq=False)
class Published(Model):
    """A model that came with a card."""

    card: Card = field(default=Card(), kw_only=True)


def card_of(model: Model) -> Card:
    return model.card if isinstance(model, Published) else Card()


def with_class_names(model: Model, names: Sequence[str] | None) -> Model:
    """An unbound `model` whose classes have these names, so that other data is numbered alike."""
    return with_card(model, replace(card_of(model), class_names=names))


def with_card(model: Model, card: Card) -> Published:
    """An unbound copy of `model` with this card."""
    return Published(
        model.net,
        bounds=model.bounds,
        mean=model.mean,
        std=model.std,
        reject=model.reject,
        output_key=model.output_key,
        card=card,
    )
