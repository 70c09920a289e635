from pathlib import Path

SCRIPT = """
import torch

policy = torch.nn.Linear(4, 2, bias=False)
policy.weight.data = torch.tensor([[0.0, 0.0, 0.0, 0.0], [0.1, 0.3, 2.0, 0.6]])
"""


def prepare():
    Path("policy.py").write_text(SCRIPT)


def check(names):
    returns = names["returns"]
    assert returns.clean == 50 and returns.attacked[-1] < 25
