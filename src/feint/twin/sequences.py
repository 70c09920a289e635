"""Steps that let the tuned twin run a network on sequences, such as sound, channels last and at any length."""

import torch
from torch import Tensor

from feint.core.precision import to_widest_float
from feint.twin.convolution import Convolution
from feint.twin.tape import Call, Key, Recording
from feint.twin.tuned import Step, guarded


def sequence_steps(recording: Recording, dtype: torch.dtype) -> dict[Key, Step]:
    """A stand-in for each `conv1d`, and for the normalisations of its weights and of its output."""
    steps: dict[Key, Step] = {}
    normed = set()
    for call in recording.calls:
        if call.name == "_weight_norm" and recording.fixed(call.args):
            steps[call.key] = lambda *args, weight=call.output: weight
            normed.add(id(call.output))
        elif call.name == "conv1d" and call.output.ndim == 3 and not isinstance(call.argument(4, "padding"), str):
            weight = call.argument(1, "weight")
            if (recording.fixed(weight) or id(weight) in normed) and recording.fixed(call.argument(2, "bias")):
                steps |= _convolution(call, recording, dtype)
    return steps


def _convolution(call: Call, recording: Recording, dtype: torch.dtype) -> dict[Key, Step]:
    weight, bias, groups = call.argument(1, "weight"), call.argument(2, "bias"), call.argument(6, "groups", 1)
    stride, padding, dilation = (
        int(torch.as_tensor(call.argument(*at))) for at in ((3, "stride", 1), (4, "padding", 0), (5, "dilation", 1))
    )
    if (weight.shape[1], groups, padding, dilation) != (1, 1, 0, 1):
        kernel, bias = weight.detach()[:, :, None].to(dtype), None if bias is None else bias.detach().to(dtype)
        layer = Convolution(kernel, bias, (1, stride), (0, padding), (1, dilation), groups, (1, call.args[0].shape[2]))
        return {call.key: guarded(weight, lambda x: layer.forward(_as_row(x)).squeeze(2))}
    norm = call.only_user("group_norm")
    if norm and norm.argument(1, "num_groups") == len(weight) and recording.fixed(norm.args[1:], norm.kwargs):
        return {call.key: guarded(weight, _Filters(call, stride, dtype, norm)), norm.key: lambda x, *_, **__: x}
    return {call.key: guarded(weight, _Filters(call, stride, dtype, None))}


class _Filters:
    """A convolution of one channel as a product with its windows, and with any norm of each output channel folded in.

    It computes in float32, since a waveform has 16 bits and bfloat16 has 8.
    """

    def __init__(self, call: Call, stride: int, dtype: torch.dtype, norm: Call | None) -> None:
        self._stride, self._dtype, self._gain = stride, dtype, None
        self._weight, self._bias = call.argument(1, "weight").detach()[:, 0].float(), _frozen(call.argument(2, "bias"))
        if norm is not None:
            gain, self._bias = _frozen(norm.argument(2, "weight")), _frozen(norm.argument(3, "bias"))
            self._gain, self._eps = 1.0 if gain is None else gain, norm.argument(4, "eps", 1e-5)

    def __call__(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            windows, weight = x[:, 0].float().unfold(1, self._weight.shape[1], self._stride), self._weight.T
            if self._gain is not None:
                # A channel's variance follows from that of the windows, which are far fewer numbers than the output.
                windows = windows - windows.mean(1, keepdim=True)
                wide_windows = to_widest_float(windows)
                covariance = wide_windows.mT @ wide_windows / windows.shape[1]
                variance = (covariance @ to_widest_float(weight) * weight).sum(1, keepdim=True).float()
                weight = weight * (variance + self._eps).rsqrt() * self._gain
            output = windows @ weight
            return (output if self._bias is None else output.add_(self._bias)).to(self._dtype).mT


def _frozen(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.detach().float()


def _as_row(x: Tensor) -> Tensor:
    """(rows, channels, length) as images that are one pixel high, with strides that read as channels last."""
    return x.mT.contiguous().unsqueeze(1).permute(0, 3, 1, 2)
