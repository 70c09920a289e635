"""A detector's ROC curve, as one HTML file."""

from feint.defenses.detectors.base import Calibrated
from feint.report.page import template


def roc_page(detector: Calibrated) -> str:
    """The page for a fitted detector."""
    found = detector.calibration
    return template("roc.html").render(
        name=detector.name,
        settings=detector.extra_repr(),
        layers=detector.layers,
        figures=found.lines(),
        line=[_position(*rates) for rates in found.roc],
        mark=_position(found.false_positive_rate, found.detection_rate),
    )


def _position(false_positives: float, detected: float) -> tuple[float, float]:
    """In percent of the plot, from its top left."""
    return round(100 * false_positives, 2), round(100 - 100 * detected, 2)
