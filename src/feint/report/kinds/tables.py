"""What the report shows of tables: the features that changed."""

from typing import NamedTuple

from feint.core.frames import changes
from feint.core.result import Result
from feint.core.text import printable

_MOST_FEATURES = 10


class Changed(NamedTuple):
    name: str
    distance: str
    before: str
    after: str
    features: list[tuple[str, ...]]
    """A name, the old value and the new one."""
    more: int


def exhibits(result: Result) -> list[Changed]:
    subject, rows, shown = result.subject, result.rows, []
    details = subject.details or {}
    texts = {int(at): words for at, words in details["texts"].items()}
    for exhibit in result.gallery:
        features = changes(exhibit.clean.numpy(), exhibit.adversarial.numpy(), details["names"], texts)
        before, after = (int(answers[exhibit.row]) for answers in (rows.prediction, rows.adversarial_prediction))
        shown.append(
            Changed(
                printable(f"Row {details['index'][exhibit.row]}"),
                f"{rows.distance[exhibit.row]:.4g}",
                printable(subject.class_name(before)),
                printable(subject.class_name(after)),
                [tuple(map(printable, feature)) for feature in features[:_MOST_FEATURES]],
                max(len(features) - _MOST_FEATURES, 0),
            )
        )
    return shown
