"""One model's settings in two spellings, and config.json's text."""

import json

CLEAN = {
    "name": "café",
    "base_path": "my modèles/m.onnx",
    "nireq": 2,
    "batch_size": -1,
    "exif_rotation": False,
    "plugin_config": {"NUM_STREAMS": 1},
    "model_version_policy": {"latest": {"num_versions": 2}},
    "dynamic_batching": {"max_batch_size": 8},
    "shape": {"x": "(-1,4)"},
}
AS_STRINGS = {key: value if isinstance(value, str) else json.dumps(value) for key, value in CLEAN.items()}


def document(*entries):
    return json.dumps({"model_config_list": [{"config": each} for each in entries]}, indent=2, ensure_ascii=False)
