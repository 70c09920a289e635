"""The classes of the trained model, copied from their source."""

from __future__ import annotations

import torch.nn as nn


class Residual(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.hidden = nn.Linear(64, 6)
        self.output = nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.hidden(x.flatten(1)).relu()
        return self.scale * self.output(hidden) + hidden[:, :3]
