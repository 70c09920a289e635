"""Tables of `Goal.leads`: for each sample, the gain along each way to meet its goal."""

import torch
from torch import Tensor

from feint.core.ledger import Ledger
from feint.twin import Views


def clean_leads(views: Views, ledger: Ledger, rows: Tensor) -> Tensor:
    """The table on the clean inputs, in the scores that the search sees. Only `rows` are filled in."""
    plain = views.plain
    scores = ledger.scores[rows] if plain.forward is views.exact.forward else plain.scores(ledger.wide[rows])
    leads = _without_nan(ledger.goal[rows].leads(scores))
    return leads.new_zeros(len(ledger.x), leads.shape[1]).index_copy_(0, rows, leads)


def record_leads(table: Tensor, rows: Tensor, leads: Tensor) -> None:
    """Raise the table to what some lanes saw."""
    table.scatter_reduce_(0, rows[:, None].expand_as(leads), _without_nan(leads).to(table), "amax")


def temperature_of(leads: Tensor) -> float:
    """A scale for the cross-entropy that makes it blind to the scale of the logits."""
    return max(float(leads.amax(1).abs().median()) / 8, 1e-30) if len(leads) else 1.0


def _without_nan(leads: Tensor) -> Tensor:
    return leads.nan_to_num(-torch.inf, neginf=-torch.inf)
