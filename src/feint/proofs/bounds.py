"""The walks over a graph: intervals forward (Gowal et al. 2019), and linear bounds backward.

The linear bounds are those of CROWN (Zhang et al. 2018), or with parallel lines those of Wong and Kolter (2018).
They work on each value's deviation from a reference pass, so that biases drop out of the backward walk.

Rounding is part of the network that is bounded, at its worst case over all orders of summation. With u the unit
roundoff, a sum z of k nonzero terms whose absolute values add up to s has no partial sum above (s + |z|) / 2 in
absolute value, so its additions err by at most k u (s + |z|) / 2. The sums of the bounds themselves are covered too.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from feint.proofs.arithmetic import ELEMENTWISE_ERROR, FLOAT64_PRECISION, bound_addition_error, bound_sum_error
from feint.proofs.bends import Bend, Lines, Relu
from feint.proofs.graph import Graph
from feint.proofs.layout import Strip
from feint.proofs.linear import Affine, Interval, Scale, Weighted
from feint.proofs.region import Ball, Box

Method = Literal["ibp", "crown-ibp", "wong-kolter", "crown"]

_CACHED, _LEAST_ROWS = 1 << 18, 32
_STRIP_ROWS, _STEP_ROWS = 48, 8
_GPU_ENTRIES = 1 << 26
_MAX_LOOSENESS = 3
"""An active neuron's upper bound is tightened where it exceeds its reference value by this factor."""
_REGION_ERROR = 16
"""The relative error of a region's extent, in units of the precision."""
_MOST_WORK = 1 << 32
"""A layer whose walks would write more numbers than this for one sample keeps its intervals."""


class Band(NamedTuple):
    """An activation's deviation is within `slope * d ± (fan * d + gap)`, where `d` is its input's."""

    slope: Tensor
    fan: Tensor
    gap: Tensor


class Linear(NamedTuple):
    """Lower bounds `slopes @ (x - centre) + offset`, and the coefficients that each activation had on the way."""

    slopes: Tensor
    offset: Tensor
    seen: dict[int, Tensor]


def room(like: Tensor) -> int:
    """How many numbers a step should work on at once."""
    return _CACHED * _widening() if like.is_cpu else _GPU_ENTRIES


def _widening() -> int:
    """Steps that fit one core's cache are too small to share between threads."""
    return 4 if torch.get_num_threads() > 1 else 1


class Bounds:
    """An interval for every node, over each row of a region. All of it is differentiable in the weights.

    `ibp` and `crown-ibp` take these from interval arithmetic alone. The other methods tighten those of the
    unstable neurons by a backward walk each. `known` holds intervals that are already proved, by node.
    `poll` is called between steps, and may raise to end the work. With `rounding` off, the bounds prove nothing.
    """

    def __init__(
        self,
        graph: Graph,
        region: Box,
        method: Method = "crown",
        *,
        known: Mapping[int, Interval] | None = None,
        poll: Callable[[], None] = lambda: None,
        rounding: bool = True,
    ) -> None:
        self.graph, self.region, self.method, self.poll = graph, region, method, poll
        self._precision = graph.precision * rounding
        self._sums_in_float64 = rounding and method in ("wong-kolter", "crown")
        """Whether the forward pass does. That halves the allowance, and is cheap beside these methods' walks."""
        blur = ELEMENTWISE_ERROR * self._precision * region.low.abs().maximum(region.high.abs())
        blur = blur.add(region.reach, alpha=(_REGION_ERROR + graph.consumer_counts[0]) * self._precision)
        self.low, self.high = [region.low - blur], [region.high + blur]
        self.noise = [blur]
        """How far each node can be from the exact affine function of the activations before it."""
        self.reference = [region.centre]
        self.bands: dict[int, Band] = {}
        self.lines: dict[int, Lines] = {}
        self._radii = {0: torch.ones_like(blur[:1])} if isinstance(region, Ball) else {}
        """For nodes that only scale the input, the half axes that a ball of radius 1 has there."""
        for at, node in enumerate(graph.nodes[1:], 1):
            if isinstance(node.rule, Affine):
                self._add_affine(at, node.rule, node.inputs)
                self._follow_ball(at, node.rule, node.inputs[0])
                continue
            assert node.rule is not None
            (source,) = node.inputs
            if known is not None:
                self._narrow(source, *known[source])
            # Over a box, intervals are exact up to the first layer.
            if method in ("wong-kolter", "crown") and graph.depths[source] > (type(region) is Box):
                self._refine(source, node.rule, tighten_active=rounding and known is None)
            self._add_bend(at, node.rule, source)

    def lower(self, matrix: Tensor) -> Tensor:
        """Lower bounds on `matrix @ output`, for a matrix shaped (rows, count, outputs)."""
        parts = []
        for part in matrix.split(self.chunk, 1):
            least = self._by_intervals(part)
            if self.method != "ibp":
                linear = self.linear(part)
                least = least.maximum(linear.offset + self.concretize(linear.slopes))
            parts.append(least)
        return torch.cat(parts, 1)

    def concretize(self, slopes: Tensor, region: Box | None = None) -> Tensor:
        """`least` of the region, by default the whole one, minus the rounding error of its sums."""
        region = self.region if region is None else region
        least = region.least(slopes)
        # The Lagrangian of a ball sums terms whose absolute values add up to at most 3 times its own.
        relative_error = bound_sum_error(self._precision, slopes.shape[2]) * (3 if isinstance(region, Ball) else 1)
        return least.sub(least.abs(), alpha=relative_error)

    def bound_product_error(self, matrix: Tensor, magnitudes: Tensor) -> Tensor:
        """The rounding error of `matrix @ values`, where `abs(values) <= magnitudes`."""
        absolute = matrix.abs()
        term_counts = absolute.detach().sign().sum(2) + 2
        return _times(absolute, magnitudes) * term_counts * bound_addition_error(self._precision, matrix.shape[2])

    def get_magnitudes(self, at: int) -> Tensor:
        """An upper bound on the absolute values of a node."""
        return (-self.low[at]).maximum(self.high[at])

    def linear(self, matrix: Tensor, lower: Mapping[int, Tensor] | None = None) -> Linear:
        """Linear functions of the input that stay below `matrix @ output`.

        `lower` may give some ReLUs other lower slopes, from 0 to 1, shaped like their node.
        """
        bands, moves = dict(self.bands), {}
        for at, wanted in (lower or {}).items():
            (slope, fan, gap), (source,) = bands[at], self.graph.nodes[at].inputs
            half = (wanted - self.lines[at].lower) / 2
            moves[at] = half * self.reference[source]
            error = 2 * (half.abs() * self._drift(source) + self._bound_gap_error(at) * moves[at].abs())
            bands[at] = Band(slope + half, fan - half, gap - moves[at] + error)
        slopes, offset, seen = self.substitute(len(self.low) - 1, matrix, bands)
        for at in moves.keys() & seen.keys():
            offset = offset + _times(seen[at], moves[at])
        if self._precision:
            offset = offset - self.bound_product_error(matrix, self.reference[-1].abs())
        return Linear(slopes, offset + _times(matrix, self.reference[-1]) - _times(matrix.abs(), self.noise[-1]), seen)

    def substitute(self, start: int, rows: Tensor, bands: Mapping[int, Band]) -> Linear:
        """Walk back from the deviation of one node, with coefficients shaped (rows, count, entries)."""
        strip, offset, seen = self._walk(start, Strip(rows, 0), bands)
        return Linear(strip.rows, offset, seen)

    def _walk(self, start: int, strip: Strip, bands: Mapping[int, Band]) -> tuple[Strip, Tensor, dict[int, Tensor]]:
        self.poll()
        shape = strip.rows.shape[:2]
        pending, seen, offset = {start: Strip(strip.rows.flatten(0, 1), strip.start)}, {}, strip.rows.new_zeros(shape)
        for at in range(start, 0, -1):
            if at not in pending:
                continue
            node, strip = self.graph.nodes[at], pending.pop(at)
            if isinstance(node.rule, Affine):
                parts = node.rule.pull_strip(strip, node.size)
            else:
                seen[at] = rows = strip.rows.view(*shape, -1)
                size, (slope, fan, gap) = rows.abs(), (part[:, None, strip.span] for part in bands[at])
                offset = offset - (gap @ size.mT)[:, 0]
                parts = [Strip((rows * slope).addcmul_(size, fan, value=-1).flatten(0, 1), strip.start)]
            for source, part in zip(node.inputs, parts, strict=True):
                if part is not None:
                    pending[source] = pending[source].plus(part) if source in pending else part
        return Strip(pending[0].rows.view(*shape, -1), pending[0].start), offset, seen

    @property
    def chunk(self) -> int:
        """How many bounds to work on at once for each row."""
        return max(_LEAST_ROWS, room(self.low[0]) // (len(self.region) * self.graph.widest))

    def _add_affine(self, at: int, rule: Affine, inputs: tuple[int, ...]) -> None:
        rows, ends = len(self.region), [(self.low[source], self.high[source]) for source in inputs]
        centres = [low.lerp(high, 0.5) for low, high in ends]
        radii = [high - centre for (_, high), centre in zip(ends, centres, strict=True)]
        if self.method != "ibp" or inputs[0] in self._radii:
            centres = [torch.cat([c, self.reference[source]]) for c, source in zip(centres, inputs, strict=True)]
        in_float64 = self._sums_in_float64 and isinstance(rule, Weighted)
        values = rule.evaluate_in_float64(*centres) if in_float64 and isinstance(rule, Weighted) else rule(*centres)
        if self._precision:
            radius, noise = self._spread_with_noise(at, rule, radii, values, in_float64)
        else:
            radius = rule.spread(*radii)
            noise = radius.new_zeros(()).expand_as(radius)
        low, high = rule.hull(*ends) or (values[:rows] - radius, values[:rows] + radius)
        self._append(low, high, noise, values[-rows:])

    def _spread_with_noise(
        self, at: int, rule: Affine, radii: list[Tensor], values: Tensor, in_float64: bool
    ) -> tuple[Tensor, Tensor]:
        """The radius of an affine node's interval, with its noise included, and that noise."""
        graph, precision, rows = self.graph, self._precision, len(self.region)
        inputs = graph.nodes[at].inputs
        magnitudes = [self.get_magnitudes(source) for source in inputs]
        is_sum = isinstance(rule, Weighted) or rule.term_count > 1
        has_reference = len(values) > rows
        sum_rate: Tensor | float = 0
        if is_sum:
            if has_reference and not (in_float64 and precision > FLOAT64_PRECISION):
                magnitudes = [magnitudes[0].maximum(self.reference[inputs[0]].abs())]
            both_precisions = graph.sum_precision + (FLOAT64_PRECISION if in_float64 else precision)
            sum_rate = rule.count_terms(magnitudes[0]) * (bound_addition_error(both_precisions, rule.term_count) / 2)
        rate = sum_rate + ELEMENTWISE_ERROR * precision
        input_rates, bias_rate = graph.add_fusion_errors(at, rate)
        errors = [
            _add_scaled(self.noise[source], m, r) for source, r, m in zip(inputs, input_rates, magnitudes, strict=True)
        ]
        if self.method != "ibp" and graph.fan_outs[at] > 1:
            # The backward walk rounds the coefficients of each input's deviation from the reference.
            for error, source in zip(errors, inputs, strict=True):
                low, high, reference = self.low[source], self.high[source], self.reference[source]
                deviation = (high - reference).maximum(reference - low)
                error.add_(deviation, alpha=bound_sum_error(precision, graph.fan_outs[at]))
        spreads = rule.spread(*(torch.cat(pair) for pair in zip(radii, errors, strict=True)))
        radius, noise = spreads[:rows], _add_scaled(spreads[rows:], rule.least_size, bias_rate)
        if not is_sum:
            return radius + noise, noise
        largest = values[:rows].abs() + radius
        noise = _add_scaled(noise, largest.maximum(values[rows:].abs()) if has_reference else largest, sum_rate)
        # Above this limit, a partial sum could overflow in some order.
        limit = precision * torch.finfo(torch.float32 if precision > FLOAT64_PRECISION else torch.float64).max
        noise = noise.masked_fill(noise.amax(1, keepdim=True) > limit, torch.inf)
        return noise.add(radius, alpha=1 + bound_sum_error(precision, rule.term_count)), noise

    def _follow_ball(self, at: int, rule: Affine, source: int) -> None:
        """A ball stays an ellipsoid under scaling, and the first layer's intervals follow from that."""
        if source in self._radii and isinstance(rule, Scale):
            self._radii[at] = rule.spread(self._radii[source])
        elif source in self._radii and isinstance(rule, Weighted):
            assert isinstance(self.region, Ball)
            reach = rule.lengths(self._radii[source]) * (1 + bound_sum_error(self._precision, rule.term_count + 4))
            reach = self.noise[at].addcmul(reach, self.region.radius)
            self._narrow(at, self.reference[at] - reach, self.reference[at] + reach)

    def _add_bend(self, at: int, rule: Bend, source: int) -> None:
        low, high, z = self.low[source], self.high[source], self.reference[source]
        least, most = rule(low), rule(high)
        error: Tensor | float = 0
        if self._precision and not isinstance(rule, Relu):
            error = self._precision * rule.error(most.maximum(-least))
            least, most = least - error, most + error
        if self.method != "ibp":
            lines = rule.lines(low, high, self.method == "wong-kolter")
            error_of_lines = lines.lower.maximum(lines.upper) * self._drift(source) + error
            self.lines[at] = lines._replace(floor=lines.floor - error_of_lines, ceiling=lines.ceiling + error_of_lines)
            under, over = lines.lower * z + lines.floor, lines.upper * z + lines.ceiling
            slope, fan = (lines.lower + lines.upper) / 2, (lines.upper - lines.lower) / 2
            gap = (over - under) / 2 + error_of_lines
            if self._precision:
                gap = gap.add(gap.abs(), alpha=self._bound_gap_error(at))
            self.bands[at] = Band(slope, fan, gap)
            z = (under + over) / 2
        self._append(least, most, low.new_zeros(()).expand_as(low), z)

    def _bound_gap_error(self, at: int) -> float:
        """The relative error with which a backward walk sums the gaps of this node into its offset."""
        return bound_sum_error(self._precision, self.graph.nodes[at].size + len(self.graph.nodes))

    def _drift(self, at: int) -> Tensor:
        """How far rounding may move a line of slope 1 on this node."""
        return self.noise[at].add(self.get_magnitudes(at), alpha=2 * self._precision)

    def _append(self, low: Tensor, high: Tensor, noise: Tensor, reference: Tensor) -> None:
        if self._precision and (consumer_count := self.graph.consumer_counts[len(self.low)]) > 2:
            # The backward walk sums the coefficients from all consumers.
            noise = noise.add((-low).maximum(high), alpha=consumer_count * self._precision)
        self.low.append(low)
        self.high.append(high)
        self.noise.append(noise)
        self.reference.append(reference)

    def _narrow(self, at: int, low: Tensor, high: Tensor) -> None:
        self.low[at], self.high[at] = self.low[at].maximum(low), self.high[at].minimum(high)

    def _refine(self, at: int, rule: Bend, *, tighten_active: bool) -> None:
        """First the end that is likelier to show a ReLU stable, and then the other end of those that are not.

        With `tighten_active`, loose upper ends of active ReLUs too, since later layers' noise grows with them.
        """
        signs = torch.ones_like(self.low[at]).masked_fill_(self.reference[at] < 0, -1)
        max_count = _MOST_WORK // sum(node.size for node in self.graph.nodes[: at + 1])
        for sign in (signs, -signs):
            wanted = rule.unstable(self.low[at], self.high[at])
            if tighten_active and sign is not signs:
                extended = wanted | (self.high[at] > _MAX_LOOSENESS * self.reference[at].abs())
                wanted = extended if extended.sum(1).max() <= max_count else wanted
            if not 0 < int(wanted.sum(1).max()) <= max_count:
                return
            least = torch.full_like(sign, -torch.inf)
            for span, chosen in self._batches(wanted, self.graph.lines[at]):
                rows = sign.new_zeros(*chosen.shape, span.stop - span.start)
                rows.scatter_(2, chosen[..., None], sign[:, span].gather(1, chosen)[..., None])
                strip, offset, _ = self._walk(at, Strip(rows, span.start), self.bands)
                region = self.region if strip.rows.shape[2] == self.low[0].shape[1] else self.region.along(strip.span)
                least = least.scatter(1, chosen + span.start, offset + self.concretize(strip.rows, region))
            end = self.reference[at] + sign * (least - self.noise[at])
            self._narrow(at, end.where(sign > 0, -torch.inf), end.where(sign < 0, torch.inf))

    def _batches(self, wanted: Tensor, line: int) -> Iterator[tuple[slice, Tensor]]:
        """Stretches of whole lines, each with places in it that between them cover the wanted entries."""
        counts, first = wanted.view(len(wanted), -1, line).sum(2).T.tolist(), 0
        step = _STEP_ROWS if len(counts) > 1 else 1
        most, enough = self.chunk * (2 if len(counts) > 1 else 1), _STRIP_ROWS * _widening()
        for last in range(1, len(counts) + 1):
            count = max(map(sum, zip(*counts[first:last], strict=True)))
            if count * len(wanted) >= enough or (count and last == len(counts)):
                span = slice(first * line, last * line)
                # Each new shape of a convolution costs as much as using it, so the counts are kept to a few.
                size = min(count + -count % step, span.stop - span.start)
                chosen = wanted[:, span].to(torch.uint8).topk(size, sorted=False).indices
                yield from ((span, part) for part in chosen.split(most // step * step, 1))
            if count == 0 or count * len(wanted) >= enough:
                first = last

    def _by_intervals(self, matrix: Tensor) -> Tensor:
        """The last affine layers are merged into the matrix, which is far tighter than the output's intervals."""
        at, offset = len(self.low) - 1, -_times(matrix.abs(), self.noise[-1])
        while isinstance(rule := (node := self.graph.nodes[at]).rule, Affine) and len(node.inputs) == 1:
            offset = offset if rule.bias is None else offset + matrix @ rule.bias
            if self._precision:
                magnitudes = rule.spread(self.get_magnitudes(node.inputs[0])) + rule.least_size
                offset = offset - self.bound_product_error(matrix, magnitudes)
            (pulled,), (at,) = rule.pull(matrix.flatten(0, 1)), node.inputs
            assert pulled is not None
            matrix = pulled.unflatten(0, matrix.shape[:2])
        error = bound_sum_error(self._precision, matrix.shape[2]) * self.get_magnitudes(at)
        if at == 0:
            return offset + _times(matrix, self.region.centre) + self.concretize(matrix) - _times(matrix.abs(), error)
        low, high = self.low[at], self.high[at]
        return offset + _times(matrix, (low + high) / 2) - _times(matrix.abs(), (high - low) / 2 + error)


def _add_scaled(base: Tensor, values: Tensor | float, factor: Tensor | float) -> Tensor:
    """`base + factor * values`, in one operation."""
    if not isinstance(factor, Tensor):
        return base.add(values, alpha=factor)
    return base.addcmul(factor, values) if isinstance(values, Tensor) else base.add(factor, alpha=values)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (vectors[:, None] @ matrices.mT)[:, 0]  # several times faster than with the vectors last
