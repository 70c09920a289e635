"""Small models with known answers, and a way to attack them."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.core.random import derive
from feint.core.run import search
from feint.evaluation.single import SingleAttack


class Linear(nn.Module):
    """Scores that are equal at mid-grey. It rounds the same way in any batch, and keeps what it is asked."""

    def __init__(self, shape=(1, 4, 4), classes=3, scale=1.0, shift=0.0):
        super().__init__()
        weight = torch.randn(classes, int(np.prod(shape)), generator=torch.Generator().manual_seed(1))
        self.weight, self.shape, self.scale, self.shift = nn.Parameter(weight), shape, scale, shift
        self.seen, self.backward = [], 0

    def forward(self, x):
        self.seen.append(x.detach().clone())
        change = x.flatten(1)[:, None] - 0.5
        if change.requires_grad:
            change.register_hook(self._count)
        return (change * self.weight).sum(2) * self.scale + self.shift

    def _count(self, gradient):
        self.backward += len(gradient)

    def labels(self, x):
        """The same classifier with nothing to look into."""
        weight = self.weight.detach().numpy()
        return ((x.detach().numpy().reshape(len(x), 1, -1) - 0.5) * weight).sum(2).argmax(1)

    def samples(self, count=12):
        """8-bit inputs near mid-grey, so that the bounds play no part, and their classes."""
        x = torch.randint(100, 156, (count, *self.shape), generator=torch.Generator().manual_seed(2)) / 255
        with torch.no_grad():
            return x, self(x).argmax(1)

    def nearest(self, x, y, norm):
        """The closed-form distance to another class."""
        weight = self.weight.detach()
        normals = weight[y, None] - weight
        gaps = (normals * (x.flatten(1)[:, None] - 0.5)).sum(2)
        if norm not in ("Linf", "L2"):
            return _sparsest(x, normals, gaps, norm).where(gaps != 0, torch.inf).amin(1)
        return (gaps / normals.norm({"Linf": 1, "L2": 2}[norm], dim=2)).nan_to_num(torch.inf).amin(1)


def _sparsest(x, normals, gaps, norm):
    """For each class, what it costs to close the gap by sending the most useful entries to their bounds."""
    room = torch.where(normals > 0, x.flatten(1)[:, None], 1 - x.flatten(1)[:, None])
    gains = normals.abs() * room
    if norm == "L1":
        slopes, order = normals.abs().sort(2, descending=True)
        gains, room = gains.gather(2, order), room.gather(2, order)
        distances = ((gaps[..., None] - gains.cumsum(2) + gains) / slopes).clamp_min(0).minimum(room).sum(2)
    else:
        if norm == "Pixels" and x.ndim > 2:
            gains = gains.unflatten(2, (x.shape[1], -1)).sum(2)
        distances = (gains.sort(2, descending=True).values.cumsum(2) <= gaps[..., None]).sum(2) + 1.0
    return distances.where(gains.sum(2) > gaps, torch.inf)


def solver_for(net, x, threat, attack, batch=256, seed=0):
    return SingleAttack(Model(net).bind(x[:4], 3), threat, attack, x[:4], seed, {"batch": batch})


def solve(solver, x, y, targets=None, index=None):
    index = np.arange(len(x)) if index is None else index
    return solver.solve(x, y.numpy(), None if targets is None else targets.numpy(), index, lambda *_: None)


def attacked(net, x, y, threat, attack, targets=None):
    """The shard that `attack` leaves, after the final check."""
    return solve(solver_for(net, x, threat, attack), x, y, targets)


def searched(net, x, y, threat, attack, *, batch=256, draws=1, **options):
    """What `attack` finds on the model itself. Afterwards `net.seen` holds only its queries."""
    model = Model(net).bind(x[:4], 3)
    getattr(net, "seen", []).clear()
    oracle = replace(Oracle.exact(model), batch=batch, draws=draws)
    return search(attack, oracle, threat, x, Goal(y), derive(np.arange(len(x)), 0), **options)
