"""Generate JPEGs for scripts/transfer.py: python make_photos.py FOLDER

Each class is a colour, under blotches and grain.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"red": (150, 60, 60), "green": (60, 150, 60), "blue": (60, 60, 150)}
PHOTOS_IN_A_CLASS = 64

rng = np.random.default_rng(0)
for name, colour in COLOURS.items():
    folder = Path(sys.argv[1], name)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(PHOTOS_IN_A_CLASS):
        blotches = (colour + rng.integers(-50, 80, (6, 8, 3))).astype(np.uint8)
        smooth = np.asarray(Image.fromarray(blotches).resize((640, 480)))
        grain = rng.integers(0, 10, (480, 640, 1), np.uint8)
        Image.fromarray(smooth.clip(max=245) + grain).save(folder / f"{index}.jpg", quality=90)
