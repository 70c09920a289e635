"""A bag-of-words classifier for texts.csv. Stored fingerprints cover this code: do not edit it."""

import torch


def classify(texts):
    return torch.tensor([[0.5 + text.count("bad"), 1.0 * text.count("good")] for text in texts])
