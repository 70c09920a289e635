"""A linear policy and its environment. Stored fingerprints cover this code: do not edit it."""

import gymnasium
import torch

policy = torch.nn.Linear(4, 2, bias=False)
policy.weight.data = torch.tensor([[0.0, 0.0, 0.0, 0.0], [0.1, 0.3, 2.0, 0.6]])


def make_environment():
    return gymnasium.make("CartPole-v1", max_episode_steps=15)
