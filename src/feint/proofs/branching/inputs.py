"""Branch and bound on the inputs, with CROWN and a few steps on its slopes for every part.

Parts inherit their neurons' intervals, so only those still unstable are bounded again. Before a part is split, its
linear bounds cut it down to where the claim can still fail.
"""

import torch
from torch import Tensor

from feint.proofs.arithmetic import bound_sum_error
from feint.proofs.bends import Relu
from feint.proofs.bounds import Bounds, Linear, room
from feint.proofs.branching.pool import Pool
from feint.proofs.claim import Claim, Task, positive

_STEPS, _STEP_SIZE, _LAST_SHARE = 4, 0.5, 0.3
_DIRECT = 0.3
"""What an input's own effect on the bound counts in the choice of a split, beside its effect on the relaxations."""
_ATTACK_EVERY, _ATTACKED, _ATTACK_STEPS = 8, 128, 20
_FLOOR, _EVENNESS = 0.05, 0.25


def split_inputs(task: Task) -> bool:
    """Whether the claim holds. It is False only where a part has become too small to split."""
    graph, region, claim, pool = task.graph, task.region, task.claim, Pool()
    sources = sorted({graph.nodes[at].inputs[0] for at in graph.bends})
    sizes = [graph.nodes[at].size for at in sources]
    unknown = region.low.new_full((1, sum(sizes)), torch.inf)
    everything = torch.ones_like(claim.offset[None, :, 0], dtype=torch.bool)
    pool.push(region.low[:, 0], region.low, region.high, everything, -unknown, unknown)
    batch, complete, rounds = max(8, room(region.low) // (max(10, claim.offset.numel()) * graph.widest)), True, 0
    free = (region.high > region.low)[0].nonzero()[:, 0]
    while len(pool):
        _, low, high, undecided, *ends = pool.pop(batch)
        known = dict(zip(sources, zip(*(end.split(sizes, 1) for end in ends), strict=True), strict=True))
        bounds = Bounds(graph, region.within(low, high), known=known, poll=task.poll)
        low, high, undecided, hardest = _narrowed(bounds, claim, undecided)
        left = undecided.any(1).nonzero()[:, 0]
        if len(left) == 0:
            continue
        low, high, undecided, slopes = low[left], high[left], undecided[left], hardest.slopes[left, 0]

        middle = (low + high) / 2
        probes = middle[:, None].repeat(1, 2 * len(free) + 2, 1)
        probes[:, 1] = low.where(slopes > 0, high)
        faces = torch.diag_embed((high - middle)[:, free])
        probes[:, 2:, free] += torch.cat([faces, -faces], 1)
        values = [value.view(*probes.shape[:2], -1) for value in graph.values(probes.flatten(0, 1))]
        slack = claim.slack(values[-1]).amin(2)
        task.test(probes.flatten(0, 1), slack.flatten())
        if (rounds := rounds + 1) % _ATTACK_EVERY == 0:
            task.descend(probes[:_ATTACKED, 1], _ATTACK_STEPS, 0.02)
            task.attack(rounds)

        # Each relaxation's cost to the bound is shared among the inputs by how far they move its neuron.
        score = _DIRECT * (slopes.abs() * (high - middle))[:, free]
        for at, weights in hardest.seen.items():
            lines, z = bounds.lines[at], values[graph.nodes[at].inputs[0]]
            moves = (z[:, 2:] - z[:, :1]).abs_().unflatten(1, (2, len(free))).sum(1)
            cost = (weights[:, 0].abs() * (lines.ceiling - lines.floor))[left]
            score += (moves * (cost / moves.sum(1).clamp_min(1e-30))[:, None]).sum(2)
        # The probes can miss what an input does, so none may stay far wider than the others for ever.
        widths = (high - low)[:, free] / (region.high - region.low)[:, free]
        score = (score + _FLOOR * score.amax(1, keepdim=True)) * widths**_EVENNESS
        splittable = ((low < middle) & (middle < high))[:, free]
        kept = splittable.any(1)
        complete &= bool(kept.all())
        if not kept.any():
            continue
        axis = free[score.nan_to_num().masked_fill(~splittable, -1).argmax(1)][:, None]
        cut = middle.gather(1, axis)
        ends = [torch.cat([low[:, :0], *(end[at][left] for at in sources)], 1) for end in (bounds.low, bounds.high)]
        for part in ((low, high.scatter(1, axis, cut)), (low.scatter(1, axis, cut), high)):
            pool.push(*(column[kept] for column in (slack.amin(1), *part, undecided, *ends)))
    return complete


def _narrowed(bounds: Bounds, claim: Claim, undecided: Tensor) -> tuple[Tensor, Tensor, Tensor, Linear]:
    """For each part, a box outside which the claim holds, the clauses still undecided, and the hardest one's bound."""
    region, shape = bounds.region, claim.offset.shape
    slopes, offset, _ = bounds.linear(claim.matrix.flatten(0, 1).expand(len(region), -1, -1))
    offset = offset + claim.offset.flatten()
    least = (offset + bounds.concretize(slopes)).unflatten(1, shape)
    parts, worst = torch.arange(len(region)), least.amax(2).masked_fill(~undecided, torch.inf).argmin(1)
    hardest = _optimised(bounds, claim[worst], least[parts, worst])
    low, high = (end.unflatten(1, shape) for end in _clipped(bounds, slopes, offset))
    low, high, (own_low, own_high) = low.amax(2), high.amin(2), _clipped(bounds, hardest.slopes, hardest.offset)
    low[parts, worst], high[parts, worst] = (
        low[parts, worst].maximum(own_low[:, 0]),
        high[parts, worst].minimum(own_high[:, 0]),
    )
    undecided = undecided & ~positive(least).any(2) & ~(low > high).any(2)
    undecided[parts, worst] &= ~positive(hardest.offset + bounds.concretize(hardest.slopes))[:, 0]
    closed = ~undecided[..., None]
    return low.masked_fill(closed, torch.inf).amin(1), high.masked_fill(closed, -torch.inf).amax(1), undecided, hardest


def _optimised(bounds: Bounds, clauses: Claim, least: Tensor) -> Linear:
    """A bound on one clause for each part. Any mixture of its rows that is above 0 shows that one of them is."""
    graph = bounds.graph
    relus = {at: bounds.lines[at] for at, bend in graph.bends.items() if isinstance(bend, Relu)}
    slopes = {at: lines.lower.clone().requires_grad_() for at, lines in relus.items()}
    logits = (least == least.amax(1, keepdim=True)).to(least).mul_(2).requires_grad_()
    # Where rows cancel in the mixture, their rounding does not.
    mixing_error = bound_sum_error(graph.precision, clauses.offset.shape[1])
    noise = bounds.noise[-1].add(bounds.get_magnitudes(-1), alpha=mixing_error)
    offsets = clauses.offset - mixing_error * clauses.offset.abs() - (clauses.matrix.abs() * noise[:, None]).sum(2)

    def bound() -> Linear:
        shares = logits.softmax(1)
        linear = bounds.linear(shares[:, None] @ clauses.matrix, slopes)
        return linear._replace(offset=linear.offset + (shares * offsets).sum(1, keepdim=True))

    for step in range(_STEPS):
        with torch.enable_grad():
            linear = bound()
            total = (linear.offset + bounds.region.least(linear.slopes)).sum()
        mixing, *gradients = torch.autograd.grad(total, [logits, *slopes.values()], materialize_grads=True)
        size = _STEP_SIZE * _LAST_SHARE ** (step / _STEPS)
        logits.add_(mixing / mixing.abs().amax(1, keepdim=True).clamp_min(1e-30), alpha=3 * size)
        for (at, slope), gradient in zip(slopes.items(), gradients, strict=True):
            slope.addcmul_(gradient.sign(), relus[at].ceiling > -4 * relus[at].floor, value=size).clamp_(0, 1)
    return bound()


def _clipped(bounds: Bounds, slopes: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """For each part and linear bound, a box around the inputs at which it is not above 0."""
    region, precision = bounds.region, bounds.graph.precision
    low, high, centre = (value[:, None] for value in (region.low, region.high, region.centre))
    terms = (slopes * (low - centre)).minimum(slopes * (high - centre))
    spare = 8 * precision * (offset.abs() + terms.abs().sum(2)) - offset - terms.sum(2)
    reach = (spare[..., None] / slopes.abs()).nan_to_num(torch.inf, torch.inf, torch.inf)
    reach = reach + 2 * precision * (low.abs() + high.abs())
    return (high - reach).where(slopes < 0, low).maximum(low), (low + reach).where(slopes > 0, high).minimum(high)
