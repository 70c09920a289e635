"""Bounds on a reduced network with optimised slopes (Xu et al. 2021) and split constraints (Wang et al. 2021).

Many bounds are worked on at once, one in each column, or lane. In a lane each neuron has one parameter: the slope
of its lower line while it is open, and the multiplier of its constraint once its sign is fixed. Every value of the
parameters gives a sound bound. The gradient is written out: it is a forward pass along the lines in use.

The parameters are optimised in the network's own type, and the best ones are then evaluated in float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from feint.core.precision import to_float64
from feint.proofs.bends import Lines, Relu
from feint.proofs.reduced import Reduced

_SLOPE_STEP, _MULTIPLIER_STEP, _LAST_SHARE = 0.4, 0.3, 0.15
_MOMENTUM, _MEMORY = 0.6, 0.9


class Ascent(NamedTuple):
    bound: Tensor
    """The best of each lane. It is proved where it exceeds the `threshold` of `Dual.ascend`, and else an estimate."""
    parameters: Tensor
    weights: Tensor
    """The coefficient of each activation in the last bound."""
    z: Tensor
    """The neurons where the relaxed problem is least, averaged over the steps."""
    x: Tensor
    """The input there in the last step, less the centre."""


def lines_of(net: Reduced) -> Lines:
    """With the lower slope of each ReLU left to the parameters."""
    relu = Relu().lines(net.low, net.high)
    ceiling = relu.ceiling + 4 * net.precision * (net.high - net.low)
    curves = net.curves
    return curves._replace(
        upper=relu.upper.where(net.relu, curves.upper), ceiling=ceiling.where(net.relu, curves.ceiling)
    )


class Dual:
    """Lower bounds on `(aim * z).sum(0)` where `signs * z >= 0`. Both are shaped (neurons, lanes)."""

    def __init__(self, net: Reduced, aim: Tensor, signs: Tensor) -> None:
        self._net, self._aim, self._signs = net, aim, signs
        lines, free, active = lines_of(net), 1 - signs.abs(), signs.relu()
        self._open = free * net.relu
        self._lower, self._upper = active + lines.lower, active.addcmul(free, lines.upper)
        self._floor, self._ceiling = lines.floor, free * lines.ceiling

    def bound(self, parameters: Tensor) -> Tensor:
        return self._backward(parameters)[0]

    def ascend(self, parameters: Tensor, steps: int, poll: Callable[[], None], threshold: float = 0) -> Ascent:
        """Adam on the parameters, with each multiplier's step scaled to the effect of its neuron."""
        net, parameters = self._net, parameters.clone()
        ceiling = torch.full_like(parameters, torch.inf).masked_fill_(self._open > 0, 1)
        mean, square, average = (torch.zeros_like(parameters) for _ in range(3))
        best, best_parameters = torch.full_like(parameters[0], -torch.inf), parameters
        for step in range(steps + 1):
            poll()
            bound, weights, slopes, lifts, x = self._backward(parameters)
            best, best_parameters = best.fmax(bound), parameters.where(bound > best, best_parameters)
            if step == steps:
                break
            z = self._forward(slopes, lifts, x)
            if step == 0:
                width = (net.high - net.low).clamp_min(1e-20)
                effect = (width.T @ (weights.abs() + self._aim.abs())) / width
                scale = weights.abs().addcmul_(effect, (1 / net.relu.sum().clamp_min(1)).where(net.relu, 1))
                scale = (scale * _MULTIPLIER_STEP).masked_fill_(self._open > 0, _SLOPE_STEP)
            average.lerp_(z, 2 / (step + 2))
            gradient = (weights.relu() * self._open).sub_(self._signs).mul_(z)
            mean.lerp_(gradient, (1 - _MOMENTUM) / (1 - _MOMENTUM ** (step + 1)))
            square.lerp_(gradient.square_(), (1 - _MEMORY) / (1 - _MEMORY ** (step + 1)))
            size = _LAST_SHARE ** (step / steps)
            parameters.addcmul_(square.add(1e-30).rsqrt_().mul_(mean), scale, value=size).clamp_min_(0).clamp_max_(
                ceiling
            )
        if len(lanes := (best > threshold).nonzero()[:, 0]):
            best[lanes] = self._prove_bounds(best_parameters, lanes)
        return Ascent(best, parameters, weights, average, x)

    def _prove_bounds(self, parameters: Tensor, lanes: Tensor) -> Tensor:
        """The bounds of `lanes`, computed in float64 and rounded down to the type of `parameters`."""
        aim, signs, selected = (
            to_float64(part.expand_as(parameters)[:, lanes]) for part in (self._aim, self._signs, parameters)
        )
        bound = Dual(self._net.in_float64, aim, signs).bound(selected)
        return (bound - self._net.precision * bound.abs()).to(parameters.dtype).to(parameters.device)

    def _backward(self, parameters: Tensor) -> tuple[Tensor, ...]:
        """The bounds, the activations' coefficients, the slopes and lifts of their lines, and the lowest inputs."""
        net = self._net
        slopes = self._lower.addcmul(parameters, self._open)
        factors = self._aim.addcmul(self._signs, parameters, value=-1)
        weights, negative = torch.zeros_like(parameters), torch.empty_like(parameters)
        for rows, matrix in reversed(net.layers):
            torch.lt(weights[rows], 0, out=negative[rows])
            factors[rows].addcmul_(weights[rows], slopes[rows].lerp_(self._upper[rows], negative[rows]))
            if rows.start:
                weights[: rows.start] += matrix.times(factors[rows], transposed=True)
        on_inputs = net.inputs.times(factors, transposed=True)
        least, x = net.region.extreme(on_inputs)
        lifts = self._floor.expand_as(weights).lerp(self._ceiling, negative)
        bound = least + (weights * lifts).sum(0) + (net.offset.T @ factors - net.noise.T @ factors.abs())[0]
        return bound, weights, slopes, lifts, x

    def _forward(self, slopes: Tensor, lifts: Tensor, x: Tensor) -> Tensor:
        net = self._net
        z, h = net.inputs.times(x).add_(net.offset), lifts
        for rows, matrix in net.layers:
            if rows.start:
                z[rows] += matrix.times(h[: rows.start])
            h[rows].addcmul_(slopes[rows], z[rows])
        return z
