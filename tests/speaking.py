"""A tiny CTC model with random weights, and clips for it."""

import json
from pathlib import Path

import numpy as np
import torch
from scipy.io import wavfile

RATE = 16_000
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUPG'"]


def recogniser(folder, kind="Wav2Vec2", **settings):
    """The model and its processor, which are saved in `folder` too."""
    import transformers

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(TOKENS)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    convolutions = {"conv_dim": (32, 32, 32), "conv_kernel": (10, 4, 4), "conv_stride": (5, 4, 4)}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(TOKENS), **convolutions, **sizes, **positions, **settings
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        net = getattr(transformers, f"{kind}ForCTC")(config).eval()
        net.lm_head.weight *= 30
        net.lm_head.bias[1:5] = torch.tensor([-30.0, -30, -30, 3])
    net.save_pretrained(folder)
    processor.save_pretrained(folder)
    return net, processor


def clip(seed, length=1600):
    return (np.random.default_rng(seed).standard_normal(length) * 2000).astype(np.int16)


def transcribe(pair, samples):
    """As a user would, from 16-bit samples or a WAV file."""
    net, processor = pair
    samples = wavfile.read(samples)[1] if isinstance(samples, str | Path) else samples
    with torch.no_grad():
        scores = net(**processor(samples / 32768, sampling_rate=RATE, return_tensors="pt")).logits
    return processor.decode(scores[0].argmax(1))
