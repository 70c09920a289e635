"""Write the weights and data in inputs/. The fixtures depend on them, so run this only to add files."""

import contextlib
import csv
import json
import string
from pathlib import Path

import manual
import numpy as np
import speaking
import torch
import toy_scenes
import transformers
from safetensors.torch import save_file
from scipy.io import wavfile
from torch import nn


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def write_images():
    labels, patterns = torch.arange(120) % 3, torch.rand(3, 1, 8, 8)
    contrast = 0.1 + 0.35 * torch.rand(len(labels), 1, 1, 1)
    pixels = (255 * (0.3 + contrast * patterns[labels] + 0.1 * torch.rand(len(labels), 1, 8, 8))).byte()
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 6), nn.ReLU(), nn.Linear(6, 3))
    with torch.no_grad():
        net[1].weight[:3] = (patterns - patterns.mean((1, 2, 3), keepdim=True)).flatten(1)
        net[3].weight[:, :3] = 4 * torch.eye(3)
    labels[::7] = (labels[::7] + 1) % 3
    save_file(net.state_dict(), "classifier.safetensors")
    manual.write_onnx("classifier.onnx", net[1], net[3], (1, 8, 8))
    np.savez_compressed("images.npz", x=pixels.numpy(), y=labels.numpy())
    np.savez_compressed("small_images.npz", x=pixels[:24, :, :4, :4].numpy(), y=labels[:24].numpy() % 2)


def write_table():
    rows = np.random.default_rng(0).normal(size=(16, 3)).round(2).tolist()
    write_csv("rows.csv", [["a", "b", "c", "label"], *([*row, "good" if row[0] > row[1] else "bad"] for row in rows)])


def write_text():
    texts = {"a good film": 1, "so very bad": 0, "bad and long": 0, "good good plot": 1}
    write_csv("texts.csv", [["text", "label"], *texts.items()])
    pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *" ".join(texts).split(), *pieces])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=32, initializer_range=1.0, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("bert")
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained("bert")


def write_speech():
    for name in ("wav2vec2", "clips"):
        Path(name).mkdir(exist_ok=True)
    Path("wav2vec2/vocab.json").write_text(json.dumps({token: index for index, token in enumerate(speaking.TOKENS)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer("wav2vec2/vocab.json")
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    convolutions = {"conv_dim": (8, 8, 8), "conv_kernel": (10, 4, 4), "conv_stride": (5, 4, 4)}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=len(speaking.TOKENS), **convolutions, **sizes, **positions)
    net = transformers.Wav2Vec2ForCTC(config).eval()
    with torch.no_grad():
        net.lm_head.weight *= 30
        net.lm_head.bias[1:4] = -30
    net.save_pretrained("wav2vec2")
    processor.save_pretrained("wav2vec2")
    rows = [["file", "transcript"]]
    for index in range(2):
        wavfile.write(f"clips/{index}.wav", speaking.RATE, speaking.clip(index, 800 + 160 * index))
        rows.append([f"{index}.wav", speaking.transcribe((net, processor), f"clips/{index}.wav")])
    write_csv("clips/transcripts.csv", rows)


if __name__ == "__main__":
    with contextlib.chdir(Path(__file__).with_name("inputs")):
        for write in (write_images, write_table, write_text, write_speech):
            torch.manual_seed(0)
            write()
        toy_scenes.write_coco(Path("coco"))
