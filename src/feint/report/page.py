"""The report: one HTML file with no scripts and no links to anything outside it."""

import base64
import io
import math
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from PIL import Image

import feint
from feint.core.text import percent, printable
from feint.report.chart import charts
from feint.report.classes import by_class
from feint.report.kinds import exhibits
from feint.report.names import Results, named


def render(results: Results) -> str:
    """The report on one result, or on several side by side, given as a mapping from their names."""
    pairs = named(results)
    columns = [
        {
            "name": name,
            "result": result,
            "summary": result.summary,
            "classes": by_class(result),
            "gallery": exhibits(result),
        }
        for name, result in pairs
    ]
    return template("report.html").render(columns=columns, charts=charts([result for _, result in pairs]))


@cache
def template(name: str) -> Template:
    """One of the pages in `templates`, which escapes all that it is given."""
    environment = Environment(
        loader=PackageLoader("feint.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "printable": printable, "data_uri": data_uri}
    environment.globals["version"] = feint.__version__
    environment.tests["finite"] = math.isfinite
    return environment.get_template(name)


def data_uri(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
