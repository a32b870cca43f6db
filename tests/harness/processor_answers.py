"""Runs in the converter's environment, and saves what the tokenizers and image processors of transformers give.

The folder that it is given has asked.json and some PNG files. Each tokenizer and processor gets a folder within it.
"""

import json
import sys
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

folder = Path(sys.argv[1])
asked = json.loads((folder / "asked.json").read_text())
for number, name in enumerate(asked["tokenizers"]):
    (tokenizer := transformers.AutoTokenizer.from_pretrained(name)).save_pretrained(folder / str(number))
    encoded = tokenizer(asked["texts"], add_special_tokens=False, return_offsets_mapping=True)
    (folder / f"{number}/known.json").write_text(json.dumps([encoded["input_ids"], encoded["offset_mapping"]]))
images = [Image.open(each).convert("RGB") for each in sorted(folder.glob("*.png"))]
for name, keys in asked["processors"].items():
    for backend in ("pil", "torchvision"):
        (own := folder / name / backend).mkdir(parents=True)
        (own / "preprocessor_config.json").write_text(json.dumps(keys))
        processor = transformers.AutoImageProcessor.from_pretrained(own, backend=backend)
        np.savez(own / "known.npz", *(processor(each, return_tensors="pt")["pixel_values"] for each in images))
        (own / "preprocessor_config.json").write_text(json.dumps(keys | {"backend": processor.backend}))
