"""Writes ResNet-50 and the names of its classes into model/. It needs transformers, torch and openvino. Then:

corkage --config_path config.json
curl 'localhost:8000/v2/models/resnet/infer?top_k=5&softmax=true' -H 'Content-Type: image/jpeg' --data-binary @cat.jpg
"""

from pathlib import Path

import openvino
import torch
from transformers import ResNetForImageClassification

network = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
model = openvino.convert_model(network, example_input=torch.zeros(1, 3, 224, 224), input=[-1, 3, 224, 224])

folder = Path(__file__).with_name("model")
openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
(folder / "labels.txt").write_text("\n".join(network.config.id2label[index] for index in range(1000)))
