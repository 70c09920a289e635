"""The file that holds anything fitted: safetensors, with a kind, a format version and settings in its header."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from feint.core import atomic
from feint.core.errors import InputError, brief

FORMAT = 1


@dataclass(frozen=True)
class Saved:
    """`kind` names the class that can use the `tensors`, and `settings` holds JSON values."""

    kind: str
    settings: dict[str, Any]
    tensors: Mapping[str, Tensor]

    def write(self, path: str | os.PathLike[str]) -> None:
        header = json.dumps({"format": FORMAT, "kind": self.kind, "settings": self.settings})
        # Copies, because safetensors takes neither channels last nor tensors that share memory.
        tensors = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in self.tensors.items()
        }
        with atomic.writing(Path(path)) as file:
            file.write(safetensors.torch.save(tensors, {"feint": header}))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["feint"])
                if header["format"] > FORMAT:
                    raise InputError(f"{path} was written by a newer feint (format {header['format']}). Upgrade.")
                return cls(header["kind"], header["settings"], {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except KeyError, TypeError, json.JSONDecodeError:
            raise InputError(f"{path} holds tensors, but feint did not fit them.") from None
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot read {path} ({brief(error)}).") from None
