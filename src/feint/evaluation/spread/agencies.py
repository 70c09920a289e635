"""Where workers come from: this machine's devices, or a cluster. Either replaces a worker that dies."""

import os
import queue
import socket
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from feint.core.errors import InputError
from feint.core.limits import get_limits
from feint.evaluation.spread.link import Link, confined
from feint.evaluation.spread.place import ADDRESS, check_devices

_CONNECT_SECONDS, _LEAVE_SECONDS = 5, 3
_DISCREET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or Ray looks for this machine's address by way of a public DNS server. It learns it from the cluster anyway.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or under `uv run` it uploads the working folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The address is settled, and this one may say to start a cluster.
    "RAY_ADDRESS": "",
}


class Agency(ABC):
    def __init__(self) -> None:
        self._events = queue.SimpleQueue[tuple[str, Any]]()

    @abstractmethod
    def hire(self, device: str, wanted: int) -> int:
        """Bring the workers on this type of device up to `wanted`, and return how many there could be."""

    @abstractmethod
    def tell(self, slot: int, message: Any) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """End every worker."""

    def hear(self) -> tuple[int, str, Any]:
        """A worker's slot, and its `Event`."""
        return self._next()[1]

    def _next(self) -> tuple[str, Any]:
        limits = get_limits()
        while True:
            limits.check_timeout()
            with suppress(queue.Empty):
                kind, content = self._events.get(timeout=limits.remaining_seconds)
                break
        if kind == "refused":
            raise InputError(content)
        return kind, content


class Machine(Agency):
    """One process for each device."""

    def __init__(self, devices: tuple[str, ...]) -> None:
        super().__init__()
        check_devices(devices)
        self._devices, self._links, self._hired = devices, dict[int, Link](), 0

    def hire(self, device: str, wanted: int) -> int:
        self._hired = max(len(self._links), min(wanted, len(self._devices)))
        for slot in range(len(self._links), self._hired):
            self._start(slot)
        return len(self._devices)

    def tell(self, slot: int, message: Any) -> None:
        self._links[slot].tell(message)

    def hear(self) -> tuple[int, str, Any]:
        slot, kind, content = super().hear()
        if kind == "died":
            self._start(slot)
        return slot, kind, content

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _start(self, slot: int) -> None:
        import torch

        device, gpus = torch.device(self._devices[slot]), ""
        if device.type == "cuda":
            index, visible = device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = visible.split(",")[index] if visible else str(index)
        link = self._links[slot] = Link("worker", confined(max(1, torch.get_num_threads() // self._hired), gpus))

        def listen() -> None:
            kind = ""
            while kind != "died":
                kind, content = link.hear()
                self._events.put(("worker", (slot, kind, content)))

        threading.Thread(target=listen, daemon=True).start()


class Cluster(Agency):
    """One worker for each CPU or GPU of a Ray cluster."""

    def __init__(self, address: str) -> None:
        super().__init__()
        if find_spec("ray") is None:
            from feint.io.extras import require

            require("ray", "ray")
        _knock(address)
        self._relay, self._early = Link("cluster", _DISCREET), list[tuple[int, str, Any]]()
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._relay.tell(address)
            self._next()
        except BaseException:
            self._relay.close()
            raise

    def hire(self, device: str, wanted: int) -> int:
        self._relay.tell(("hire", "GPU" if device == "cuda" else "CPU", wanted))
        while (event := self._next())[0] != "hired":
            self._early.append(event[1])
        return event[1]

    def hear(self) -> tuple[int, str, Any]:
        return self._early.pop(0) if self._early else super().hear()

    def tell(self, slot: int, message: Any) -> None:
        self._relay.tell(("tell", slot, message))

    def close(self) -> None:
        self._relay.close(_LEAVE_SECONDS)

    def _listen(self) -> None:
        while (event := self._relay.hear())[0] != "died":
            self._events.put(event)
        self._events.put(("refused", "The Ray cluster was lost. With --out, the same command resumes the run."))


def _knock(address: str) -> None:
    """Ray itself would try for minutes."""
    if found := ADDRESS.fullmatch(address):
        try:
            socket.create_connection((found["host"].strip("[]"), int(found["port"])), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"No Ray cluster answers at {address} ({error}). Check the address, or start one: ray start --head."
            ) from None
