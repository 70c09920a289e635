"""Where a user asked for a job to run."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from feint.core.errors import InputError

if TYPE_CHECKING:
    import torch

type Devices = str | torch.device | Sequence[str | torch.device]

ADDRESS = re.compile(r"(?:ray://)?(?P<host>[\w.-]+|\[[\da-fA-F:.]+\]):(?P<port>\d{1,5})")


@dataclass(frozen=True)
class Place:
    devices: tuple[str, ...] = ()
    """With none, wherever the model is."""
    ray: str | None = None

    @classmethod
    def of(cls, device: Any, ray: Any = None) -> Self:
        given = device.split(",") if isinstance(device, str) else device
        names = [str(name).strip() for name in (given if isinstance(given, list | tuple) else [given])]
        devices = () if device is None else tuple(f"cuda:{name}" if name.isdecimal() else name for name in names)
        if ray is not None:
            if devices not in ((), ("cpu",), ("cuda",)):
                raise InputError(f"On a cluster the device is cpu or cuda, not {','.join(names)}: it uses them all.")
            return cls(devices, _address(ray))
        if device is not None and not devices:
            raise InputError("The list of devices is empty. Give some, such as cuda:0,cuda:1, or None.")
        return cls(devices)

    def __str__(self) -> str:
        return ",".join(self.devices)

    @property
    def spread(self) -> bool:
        """Whether other processes do the work."""
        return self.ray is not None or len(self.devices) > 1

    @property
    def lifted(self) -> bool:
        """Whether the workers have GPUs and this machine, as is usual for the head of a cluster, has none."""
        if self.ray is None or self.devices != ("cuda",):
            return False
        import torch

        return not torch.cuda.is_available()

    @property
    def home(self) -> str | None:
        """Where this process loads the model."""
        return "cpu" if self.lifted else next(iter(self.devices), None)


def kind_of(device: str) -> str:
    """Such as `cuda` for `cuda:0,cuda:1`."""
    return re.split("[:,]", device)[0]


def check_devices(devices: Sequence[str]) -> None:
    import torch

    try:
        (kind,) = {torch.device(name).type for name in devices}
    except RuntimeError, ValueError:
        raise InputError(f"Give devices of one type, such as cuda:0,cuda:1, not {','.join(devices)!r}.") from None
    # Counted and not tried, or this process would take memory on each.
    count = torch.cuda.device_count() if kind == "cuda" else None
    if count is not None and (absent := [name for name in devices if (torch.device(name).index or 0) >= count]):
        raise InputError(f"There is no device {absent[0]}: this machine has {count} for CUDA. Leave it out.")


def _address(given: Any) -> str:
    address = (os.environ.get("RAY_ADDRESS") or "auto") if given == "auto" else given
    found = ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if address != "auto" and not (found and 0 < int(found["port"]) < 1 << 16):
        raise InputError(
            f"feint attaches to a Ray cluster that is running, and never starts one, so it cannot use {address!r:.60}."
            "\nGive HOST:PORT as `ray start --head` prints it, ray://HOST:PORT, or auto."
        )
    return address
