"""Branch and bound on ReLUs: beta-CROWN (Wang et al. 2021), with filtered branching (De Palma et al. 2021).

Candidates are ranked by the gap that their relaxation leaves where the relaxed problem is least, and the best few
are tried with one backward pass each.
"""

import torch
from torch import Tensor

from feint.proofs.branching.pool import Pool
from feint.proofs.claim import Task, positive
from feint.proofs.dual import Ascent, Dual, lines_of
from feint.proofs.slopes import Problem

_PARENTS, _GPU_PARENTS = 48, 1024
_STEPS, _CANDIDATES = 10, 4
_LEAF_TRIES, _LEAF_STEPS = 6, 100
_ATTACK_EVERY, _ATTACKED, _ATTACK_STEPS = 32, 16, 20


def split_relus(task: Task, problem: Problem) -> bool:
    """Whether the problem's clause holds. It is False only where no split is left to make."""
    net, pool, complete = problem.net, Pool(), True
    signs, ascent, bound = problem.signs, problem.ascent, problem.ascent.bound
    tries, rounds = torch.zeros_like(bound), 0
    while True:
        if len(bound):
            choice = _choose(problem, signs, ascent)
            tries = tries + (choice < 0)
            kept = tries <= _LEAF_TRIES
            complete &= bool(kept.all())
            columns = bound, signs.T.to(torch.int8), ascent.parameters.T, choice, tries
            pool.push(*(column[kept] for column in columns))
            if rounds % _ATTACK_EVERY == 0 or rounds & (rounds - 1) == 0 or tries.any():
                starts = ascent.x.T[bound.argsort()[:_ATTACKED]]
                task.descend(net.region.centre + starts, _ATTACK_STEPS)
        if len(pool) == 0:
            return complete
        rounds += 1
        bound, signs, parameters, choice, tries = pool.pop(_PARENTS if bound.is_cpu else _GPU_PARENTS)
        signs, parameters = _children(signs.T.to(parameters), parameters.T, choice)
        # A leaf has one child, itself, which gets more steps.
        lanes = torch.cat([choice >= 0, torch.ones_like(choice, dtype=torch.bool)])
        signs, parameters, bound, tries = (
            signs[:, lanes],
            parameters[:, lanes],
            bound.repeat(2)[lanes],
            tries.repeat(2)[lanes],
        )
        steps = _LEAF_STEPS if tries.any() else _STEPS
        ascent = Dual(net, problem.aim, signs).ascend(parameters, steps, task.poll)
        left = ~positive(ascent.bound)
        ascent = Ascent(*(part[..., left] for part in ascent))
        signs, bound, tries = signs[:, left], ascent.bound.maximum(bound[left]), tries[left]


def _children(signs: Tensor, parameters: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
    """Each lane with its chosen neuron active, and then each with it inactive. A choice of -1 changes nothing."""
    chosen = signs.new_zeros(signs.shape).scatter_(0, choice.clamp_min(0)[None], (choice >= 0).to(signs)[None])
    return torch.cat([signs + chosen, signs - chosen], 1), (parameters * (1 - chosen)).repeat(1, 2)


def _choose(problem: Problem, signs: Tensor, ascent: Ascent) -> Tensor:
    """The neuron to split in each lane, or -1 where all are split."""
    net, z, weights = problem.net, ascent.z, ascent.weights
    lines, free = lines_of(net), net.relu & (signs == 0)
    gap = (lines.upper * z + lines.ceiling - z.relu()).relu() + 0.25 * lines.ceiling
    score = (gap * (weights.abs() * 1e-3 - weights.clamp_max(0))).nan_to_num().masked_fill(~free, -1)
    scores, candidates = score.topk(min(_CANDIDATES, len(net)), 0)
    candidates = candidates.masked_fill(scores < 0, -1)
    trials = _children(signs.repeat(1, len(scores)), ascent.parameters.repeat(1, len(scores)), candidates.flatten())
    bounds = Dual(net, problem.aim, trials[0]).bound(trials[1]).view(2, len(scores), -1)
    merit = bounds.mean(0).nan_to_num().masked_fill(candidates < 0, -torch.inf)
    return candidates.gather(0, merit.argmax(0, keepdim=True))[0]
