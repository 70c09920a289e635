"""Hands errands to workers, one at a time each, and takes their outcomes as they come."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from feint.core.errors import InputError
from feint.core.limits import get_limits
from feint.evaluation.spread.agencies import Agency, Cluster, Machine
from feint.evaluation.spread.place import Place

_LIVES = 3
"""An errand may cost so many workers. One or two can be bad luck."""


@dataclass(frozen=True)
class Errand:
    number: int
    name: str
    """For messages, such as "shard 3 of 10"."""
    work: bytes
    """A packed function of what the worker holds and a `Progress`."""
    needs: Mapping[str, Callable[[], bytes]]
    """What the worker must hold, by key. Each is sent to a worker once."""


class Crew:
    def __init__(self, agency: Agency, place: Place) -> None:
        self.place, self._agency = place, agency
        self._idle, self._holds = deque[int](), dict[int, set[str]]()

    def hire(self, device: str, wanted: int) -> int:
        """Start up to `wanted` workers on this type of device, without waiting. Returns how many there could be."""
        return self._agency.hire(device, wanted)

    def run(
        self,
        errands: Iterable[Errand],
        progress: Callable[[int, str, float], None],
        can_overlap: Callable[[list[int]], bool] = lambda numbers: True,
    ) -> Iterator[tuple[int, Any]]:
        """Each errand's number and outcome, exactly once. `errands` is read one ahead of the workers.

        An errand starts beside others only if `can_overlap` accepts all of their numbers.
        """
        from feint.evaluation.spread.packing import unpack

        source, waiting, busy = iter(errands), deque[Errand](), dict[int, Errand]()
        deaths, stillborn = Counter[int](), Counter[int]()
        limits = get_limits()

        def read_ahead() -> bool:
            if not waiting and (errand := next(source, None)) is not None:
                waiting.append(errand)
            return bool(waiting)

        def can_start() -> bool:
            if not (waiting and self._idle):
                return False
            return not busy or can_overlap([errand.number for errand in (*busy.values(), waiting[0])])

        def hand_out() -> None:
            slot = self._idle.popleft()
            busy[slot] = errand = waiting.popleft()
            needs = {key: packed() for key, packed in errand.needs.items() if key not in self._holds[slot]}
            self._holds[slot] |= needs.keys()
            self._agency.tell(slot, (needs, errand.work, limits.max_queries is not None))

        while read_ahead() or busy:
            if can_start():
                hand_out()
                continue
            slot, kind, content = self._agency.hear()
            if kind == "progress":
                progress(busy[slot].number, *content)
            elif kind == "queries":
                limits.reserve_queries(content)
                self._agency.tell(slot, True)
            elif kind == "ready":
                _check_versions(content)
                self._holds[slot], stillborn[slot] = set(), 0
                self._idle.append(slot)
            elif kind == "done":
                number, content = busy.pop(slot).number, [content]
                self._idle.appendleft(slot)  # it is set up already, which costs another worker queries
                if can_start():
                    hand_out()  # first, so that the worker does not wait while the outcome is stored
                yield number, unpack(content.pop())
            elif kind == "failed":
                raise InputError(content[1]) if content[0] else RuntimeError(f"A worker failed.\n{content[1]}")
            elif slot in busy:
                waiting.appendleft(lost := busy.pop(slot))
                deaths[lost.number] += 1
                if deaths[lost.number] == _LIVES:
                    raise InputError(
                        f"{_LIVES} workers died on {lost.name} ({content}). They may lack memory, or the model may "
                        "crash there.\nWith --out, what is finished is kept, and the same command resumes the run."
                    )
                logging.getLogger("feint").warning(f"A worker died on {lost.name} ({content}). Another takes it over.")
            else:
                self._idle = deque(other for other in self._idle if other != slot)
                stillborn[slot] += 1
                if stillborn[slot] == _LIVES:
                    raise InputError(f"Workers die as they start ({content}). Check their memory and their PyTorch.")


@contextmanager
def open_crew(place: Place) -> Iterator[Crew]:
    """It attaches to a cluster at once, and starts no worker until `hire`. None outlives the block."""
    with closing(Machine(place.devices) if place.ray is None else Cluster(place.ray)) as agency:
        yield Crew(agency, place)


def _check_versions(theirs: Mapping[str, str]) -> None:
    from feint.evaluation.spread.packing import versions

    for name, ours in versions().items():
        if theirs.get(name) != ours:
            raise InputError(
                f"A worker has {name} {theirs.get(name)}, and this process has {ours}. Install one version everywhere."
            )
