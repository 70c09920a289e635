"""Tiny text classifiers, with sentences and word vectors for them."""

import math
import string
from pathlib import Path

import numpy as np
import torch

GROUPS = [
    {"good": 3, "fine": 1, "decent": 0.25, "bad": -3},
    {"dull": -3, "slow": -1, "calm": 0.5},
    {"film": 0.125, "movie": -0.25, "picture": 0},
    {"story": 0, "plot": -0.5, "tale": 0.75},
    {"cast": 0.25, "crew": -0.125},
]
"""Each word's weight for class 1. By `write_vectors`, the words of a group are alike."""
WEIGHTS = {word: weight for group in GROUPS for word, weight in group.items()}


def bag(texts):
    """Logits that add up the weights of the words."""
    return np.array([[0, 0.0625 + sum(WEIGHTS.get(word, 0) for word in text.lower().split())] for text in texts])


def sentences(count, length=5, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(list(WEIGHTS), length)) for _ in range(count)]


def write_vectors(path):
    """The cosine is 0.8 within a group, and 0 between groups."""
    lines = []
    for number, group in enumerate(GROUPS):
        for word in group:
            vector = np.zeros(len(GROUPS) + len(WEIGHTS))
            vector[[number, len(GROUPS) + len(lines)]] = math.sqrt(0.8), math.sqrt(0.2)
            lines.append(" ".join([word, *map(str, vector)]))
    Path(path).write_text("\n".join(lines))
    return path


def tokenizer():
    import transformers

    pieces = [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WEIGHTS, *pieces]
    return transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})


def classifier(folder):
    """A BERT with random weights and a window of 32 tokens, and its tokenizer. Both are saved in `folder` too."""
    import transformers

    tokens = tokenizer()
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    names = {0: "NEGATIVE", 1: "POSITIVE"}
    config = transformers.BertConfig(
        vocab_size=len(tokens), max_position_embeddings=32, initializer_range=0.08, id2label=names, **sizes
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        net = transformers.BertForSequenceClassification(config).eval()
        net.classifier.weight *= 10
        net.classifier.bias -= net(**tokens(sentences(32), return_tensors="pt")).logits.mean(0)
    net.save_pretrained(folder)
    tokens.save_pretrained(folder)
    return net, tokens


def classify(pair, texts):
    """As a user would, one text at a time."""
    net, tokens = pair
    with torch.no_grad():
        return [
            int(net(**tokens(t, truncation=True, max_length=32, return_tensors="pt")).logits.argmax()) for t in texts
        ]
