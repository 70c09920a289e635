"""What the report shows of policies: how the reward of an episode adds up, with and without the attack."""

from typing import Any, NamedTuple

import numpy as np

from feint.core.kinds.policies import show
from feint.core.result import Result
from feint.core.text import counted

_MOST = 6


class Course(NamedTuple):
    points: str
    """Of a line in a box of 100 by 100."""
    text: str


class Replay(NamedTuple):
    name: str
    method: str
    clean: Course
    attacked: Course


def exhibits(result: Result) -> list[Replay]:
    """The episodes that lost most."""
    each = result.measures["Return"].each
    assert each is not None
    loss = np.where(result.status == "error", 0, each[:, 0] - each[:, -1])
    return [_replay(result, row) for row in np.argsort(-loss, kind="stable")[:_MOST] if loss[row] > 0]


def _replay(result: Result, row: int) -> Replay:
    record = result.rows.record[row]
    both = record["clean"], record["attacked"][-1]
    heights = [height for said in both for height in said["trace"]]
    top, span, steps = max(heights), max(heights) - min(heights) or 1, max(said["steps"] for said in both)

    def course(said: dict[str, Any]) -> Course:
        along = np.linspace(0, 100 * said["steps"] / steps, len(said["trace"]))
        points = " ".join(f"{x:.1f},{100 * (top - y) / span:.1f}" for x, y in zip(along, said["trace"], strict=True))
        return Course(points, f"{show(said['return'])} in {counted(said['steps'], 'step')}")

    return Replay(f"Seed {record['truth']['seed']}", str(result.rows.method[row]), *map(course, both))
