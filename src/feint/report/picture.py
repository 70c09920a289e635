"""The gallery as one picture."""

from PIL import Image, ImageDraw, ImageFont, ImageOps

from feint.core.result import Result
from feint.core.text import percent
from feint.report.drawing import COLOURS, FAINT, INK
from feint.report.names import Results, named
from feint.report.panels import triples

_CELL, _GAP, _MARGIN, _HEAD, _CAPTION, _LEGEND = 112, 8, 24, 36, 26, 72


def gallery_picture(results: Results, columns: int = 8) -> Image.Image:
    """A band for each result: the inputs, below them the magnified changes, and then the examples."""
    bands = [(name, result, triples(result)[:columns]) for name, result in named(results)]
    heights = [_HEAD + _MARGIN + (3 * (_CELL + _CAPTION) if shown else 0) for _, _, shown in bands]
    width = 2 * _MARGIN + _LEGEND + max(5, *(len(shown) for _, _, shown in bands)) * (_CELL + _GAP) - _GAP
    picture = Image.new("RGB", (width, _MARGIN + sum(heights)), "white")
    pen, large, small = ImageDraw.Draw(picture), ImageFont.load_default(18), ImageFont.load_default(14)

    def fitted(text: str, room: int, font: ImageFont.ImageFont | ImageFont.FreeTypeFont) -> str:
        while pen.textlength(text, font) > room:
            text = text[: min(200, len(text) - 4)] + "..."
        return text

    top = _MARGIN
    for (name, result, shown), height in zip(bands, heights, strict=True):
        heading = f"{name}: {percent(result.clean_accuracy, result.samples)} clean, {_outcome(result)}"
        pen.text((_MARGIN, top), fitted(heading, width - 2 * _MARGIN, large), INK, large)
        for row, (legend, colour) in enumerate((("Input", INK), ("Change", FAINT), ("Result", COLOURS[1]))):
            y = top + _HEAD + row * (_CELL + _CAPTION)
            if shown:
                pen.text((_MARGIN, y + _CELL // 2), legend, FAINT, small, anchor="lm")
            for column, triple in enumerate(shown):
                x = _MARGIN + _LEGEND + column * (_CELL + _GAP)
                image = triple.images[row].convert("RGB")
                method = Image.Resampling.NEAREST if max(image.size) < _CELL else Image.Resampling.BICUBIC
                picture.paste(ImageOps.pad(image, (_CELL, _CELL), method, color="white"), (x, y))
                caption = fitted(triple.captions[row], _CELL, small)
                pen.text((x + _CELL // 2, y + _CELL + 4), caption, colour, small, anchor="ma")
        top += height
    return picture


def _outcome(result: Result) -> str:
    threat, attack = result.threats[-1], "attack" if result.settings.target is None else "a targeted attack"
    if threat.eps is None:
        return f"median distance {result.median_distance:.4g} in {threat} under {attack}"
    return f"{percent(result.robust_accuracy, result.samples)} under {attack} within {threat}"
