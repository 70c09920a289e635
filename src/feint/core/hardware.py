"""Devices, and what they can do."""

import ctypes
import sys

import numpy as np
import torch

from feint.core.errors import InputError, brief

_MAX_MMAP_THRESHOLD = (32 << 20) - (1 << 14)  # just under the limit in mallopt(3)


def device_named(name: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {str(name)!r} cannot be used ({brief(error)}). Try cpu.") from None


def destination(asked: str | torch.device | None, home: torch.device, *, named: bool) -> torch.device:
    """Where a model runs: where it was `asked` to, else on CUDA if it was loaded by name, else where it is."""
    return device_named(asked or ("cuda" if named and torch.cuda.is_available() else home))


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    abilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, which it would otherwise unmap and fault in again on every pass.

    It raises its own thresholds whenever a program frees a mapped block, so this changes no setting of the allocator.
    """
    np.empty(_MAX_MMAP_THRESHOLD, np.uint8)


def release_freed_memory() -> None:
    """Small results that stay between large freed blocks keep glibc from using those again, or returning them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
