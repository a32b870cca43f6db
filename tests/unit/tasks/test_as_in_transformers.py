"""Where tokens lie in a text, and which pixels an image becomes, against transformers itself."""

import json
import subprocess

import numpy as np
import pytest
from PIL import Image

from corkage.config.model_settings import ModelSettings
from corkage.config.tasks import Task
from corkage.tasks.labelling.image_recipe import read_image_recipe
from corkage.tasks.labelling.token_spans import TokenSpans
from corkage.tasks.tokenization import Tokenizer
from corkage.tensors.decoding import DecodeBudget
from harness import hub
from harness.server import ROOT

pytestmark = pytest.mark.slow
TOKENIZERS = [hub.NER, hub.SENTIMENT, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
_WORDS = "a Paris O'Neill naïve İstanbul ΟΔΟΣ Straße 3.14 ## - … ﬁn ½ 東京 한국 ภาษา 🍷 👩\u200d🔬 x🍷y ⨌ a▁b"
PIECES = [
    *_WORDS.split(),
    "e\u0301",
    "\u00a0",
    "\u200b",
    "\x00",
    "\t",
    "\n",
    " ",
    " ",
    " ",
    " ",
    "  ",
    "\u3000",
    "z" * 101,
    "\ufffd",
]
FAMILIES = "ViT", "Siglip", "Beit", "DeiT", "Bit", "CLIP", "MobileNetV1", "MobileNetV2", "ConvNext", "Detr"
PROCESSORS = {name: {"image_processor_type": f"{name}ImageProcessor"} for name in FAMILIES}
PROCESSORS |= {f"{name} with a size": keys | {"size": 96} for name, keys in PROCESSORS.items()}
PROCESSORS["Detr with a size"] |= {"max_size": 150}
PROCESSORS["unscaled"] = PROCESSORS["ViT"] | {"do_resize": False, "do_rescale": False, "do_normalize": False}


@pytest.fixture(scope="module")
def texts():
    random = np.random.default_rng(0)
    return [
        "".join(PIECES[each] for each in random.integers(len(PIECES), size=random.integers(12))) for _ in range(2000)
    ]


@pytest.fixture(scope="module")
def known(tmp_path_factory, texts):
    folder, random = tmp_path_factory.mktemp("known"), np.random.default_rng(0)
    for number, size in enumerate([(427, 640), (1501, 333), (37, 91), (224, 224), (96, 1801)]):
        Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)).save(folder / f"{number}.png", compress_level=0)
    (folder / "asked.json").write_text(json.dumps({"texts": texts, "tokenizers": TOKENIZERS, "processors": PROCESSORS}))
    subprocess.run([hub.converters_python(), "-P", ROOT / "tests/harness/processor_answers.py", folder], check=True)
    return folder


@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_token_lies_where_transformers_says(known, texts, name):
    folder = known / str(TOKENIZERS.index(name))
    document = (folder / "tokenizer.json").read_text()
    spans, wrong = TokenSpans(document, Tokenizer(document)), []
    for text, ids, offsets in zip(texts, *json.loads((folder / "known.json").read_text()), strict=True):
        for id, own, (start, end) in zip(ids, spans.of(text, ids), offsets, strict=True):
            # A token of nothing but spaces has no characters of its own. An accent stays with its letter.
            is_space = not spans.spellings[id].strip("▁") or not text[start:end].strip(" ")
            if not is_space and own not in [(start, end), (start, end + text.startswith("\u0301", end))]:
                wrong.append((text, spans.spellings[id], own, (start, end)))
    assert sorted(wrong, key=lambda each: len(each[0]))[:12] == []


@pytest.mark.parametrize("backend", ["pil", "torchvision"])
@pytest.mark.parametrize("name", PROCESSORS)
def test_an_image_becomes_the_same_pixels(known, name, backend):
    recipe = read_image_recipe(known / name / backend, Task.IMAGE_CLASSIFICATION, ModelSettings(name="m"), 2**30)
    for file, expected in zip(
        sorted(known.glob("*.png")), np.load(known / name / backend / "known.npz").values(), strict=True
    ):
        np.testing.assert_allclose(
            recipe.pixels(Image.open(file), DecodeBudget(2**30)), expected, atol=1e-5, err_msg=file.name
        )
