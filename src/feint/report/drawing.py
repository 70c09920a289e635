"""The colours and axes of every plot, and an SVG picture that grows downwards."""

import math
from xml.etree.ElementTree import Element, SubElement, tostring

from feint.core.text import printable

WIDTH, MARGIN = 800, 20
INK, FAINT, RULE = "#1b1f27", "#5c6470", "#e1e4e9"
COLOURS = ("#364fc7", "#c2255c", "#087f5b", "#e8890c", "#9c36b5", "#15aabf", "#74b816", "#8d5524")
LETTER = 8
"""About how wide a character is."""
_LINE = 20


def round_marks(values: list[float]) -> list[float]:
    """A few round numbers for an axis, which span the values and zero."""
    low, high = min([0, *values]), max([0, *values])
    high += low == high
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= high - low)
    return [step * count for count in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


class Drawing:
    def __init__(self) -> None:
        self.top: float = MARGIN
        """Where the free space begins."""
        style = "font: 13px system-ui, sans-serif; background: white"
        self._root = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img", style=style)
        self.add("rect", {"width": "100%", "height": "100%", "fill": "white"})

    def add(self, tag: str, attributes: dict[str, str | float]) -> Element:
        values = {name: v if isinstance(v, str) else f"{round(v, 2):g}" for name, v in attributes.items()}
        return SubElement(self._root, tag, values)

    def text(
        self, x: float, y: float, text: str, anchor: str = "middle", room: float = WIDTH, colour: str = FAINT
    ) -> Element:
        """A line whose middle is at the height `y`, cut short to fit `room`."""
        text, most = printable(text), max(2, int(room / LETTER))
        element = self.add("text", {"x": x, "y": y + 4.5, "text-anchor": anchor, "fill": colour})
        # Models' names differ at their ends more often than in the middle.
        head = (most - 1) // 4
        element.text = text if len(text) <= most else f"{text[:head]}\N{HORIZONTAL ELLIPSIS}{text[head + 1 - most :]}"
        return element

    def title(self, text: str) -> None:
        self.text(MARGIN, self.top + _LINE / 2, text, "start", colour=INK).set("font-weight", "bold")
        self.top += 1.5 * _LINE

    def key(self, entries: list[tuple[str, str]]) -> None:
        """Names beside their colours, in as many lines as they need."""
        x = MARGIN
        for name, colour in entries:
            room = min(LETTER * (len(printable(name)) + 1), WIDTH // 2)
            if x + 16 + room > WIDTH - MARGIN:
                x, self.top = MARGIN, self.top + _LINE
            self.add("rect", {"x": x, "y": self.top - 5, "width": 10, "height": 10, "rx": 3, "fill": colour})
            self.text(x + 16, self.top, name, "start", room)
            x += 20 + room
        self.top += _LINE * bool(entries)

    def __str__(self) -> str:
        self._root.set("viewBox", f"0 0 {WIDTH} {self.top:.0f}")
        return tostring(self._root, "unicode")
