"""The samples that are still unbroken after each of AutoAttack's four attacks."""

import copy
import json
from pathlib import Path

import material
from material import Case
from pyautoattack import AutoAttack

ATTACK_NAMES = ("apgd-ce", "apgd-t", "fab-t", "square")


def run_autoattack(case: Case, attack_names: tuple[str, ...] = ATTACK_NAMES) -> dict[str, list[int]]:
    """Run the attacks of the standard version in turn. Return the indices that are still correct after each."""
    model = copy.deepcopy(case.model).requires_grad_(False)
    suite = AutoAttack(model, norm=case.threat.norm, eps=case.threat.eps, seed=0, device=case.x.device)
    indices, unbroken = material.correct(model, case.x, case.y).nonzero()[:, 0], {}
    for name in attack_names:
        if len(indices):
            suite.attacks_to_run = [name]
            examples, _ = suite.run_standard_evaluation(case.x[indices], case.y[indices], batch_size=250)
            indices = indices[material.correct(model, examples, case.y[indices])]
        unbroken[name] = indices.tolist()
    return unbroken


def load_reference(directory: Path, case: Case) -> dict[str, set[int]]:
    """Return the unbroken samples by attack name. They are computed once, and stored in `directory`."""
    path = directory / "reference" / f"{case.name}-{len(case.x)}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(run_autoattack(case)))
    return {name: set(indices) for name, indices in json.loads(path.read_text()).items()}
