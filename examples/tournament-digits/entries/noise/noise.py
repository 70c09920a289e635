"""Move every pixel by the whole budget, up or down at random."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

source, destination, eps = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
random = np.random.default_rng(0)
for file in sorted(source.glob("*.png")):
    pixels = np.asarray(Image.open(file), int)
    noisy = pixels + random.choice([-eps, eps], pixels.shape)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(destination / file.name)
