"""Whisper's encoder and decoder, as optimum-cli exports them."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from corkage.config.json_files import JsonFile
from corkage.engines.openvino.core import core
from corkage.engines.openvino.reading import read_model
from corkage.errors import LoadError, UnreadableModel
from corkage.tasks.genai.messages import Launch
from corkage.tasks.genai.whisper.messages import SAMPLE_RATE
from corkage.tasks.genai.whisper.spectrum import FRAME, HOP, features
from corkage_client.wire.datatypes import Array

_DECODER_INPUTS = {"input_ids", "encoder_hidden_states", "beam_idx"}
# Only some releases of transformers give the decoder this input.
_POSITIONS = "cache_position"
# Whispers of every size have this.
_HEAD_WIDTH = 64


class Network:
    """Hears one window at a time, and then predicts any number of sequences of tokens for it."""

    def __init__(self, launch: Launch, properties: dict[str, Any], alignment_heads: list[tuple[int, int]]) -> None:
        encoder, decoder = (read_model(launch.path / f"openvino_{x}_model.xml", []) for x in ("encoder", "decoder"))
        names = {name for port in decoder.inputs for name in port.names}
        if not names >= _DECODER_INPUTS or len(decoder.inputs) > len(_DECODER_INPUTS) + (_POSITIONS in names):
            raise UnreadableModel(
                "its decoder keeps no state; export it with the task automatic-speech-recognition-with-past"
            )
        self._takes_positions = _POSITIONS in names
        if launch.settings.enable_word_timestamps:
            decoder.add_results([ops.result(_attention_scores(decoder, alignment_heads))])
        self._encoder, self._decoder = (
            core().compile_model(each, str(launch.target), properties).create_infer_request()
            for each in (encoder, decoder)
        )
        self._bands, self._frames = _features_shape(launch.path / "preprocessor_config.json")
        self.window_samples = self._frames * HOP
        self._position = 0
        self._decoder.set_tensor("beam_idx", ov.Tensor(np.zeros(1, np.int32)))

    def hear(self, samples: Array) -> None:
        self._encoder.infer([features(samples, self._bands, self._frames)[None]], share_outputs=True)
        self._decoder.set_tensor("encoder_hidden_states", self._encoder.get_output_tensor(0))

    def begin(self, tokens: list[int]) -> Array:
        """The logits of the token after these, in a new sequence."""
        self._decoder.reset_state()
        self._position = 0
        return self.follow(tokens)

    def follow(self, tokens: list[int]) -> Array:
        self._decoder.set_tensor("input_ids", ov.Tensor(np.array([tokens], np.int64)))
        if self._takes_positions:
            self._decoder.set_tensor(_POSITIONS, ov.Tensor(self._position + np.arange(len(tokens), dtype=np.int64)))
        self._position += len(tokens)
        self._decoder.infer(share_outputs=True)
        return np.array(self._decoder.get_tensor("logits").data[0, -1], np.float32)

    def attention(self, tokens: list[int]) -> Array:
        """How well each moment of the window matches each token, by head, token and moment, and before the softmax."""
        self.begin(tokens)
        return np.array(self._decoder.output_tensors[-1].data[0], np.float32)


def _features_shape(file: Path) -> tuple[int, int]:
    """The bands and the frames of a window."""
    config = JsonFile(file).parse() if file.is_file() else {}
    for key, usual in (("sampling_rate", SAMPLE_RATE), ("n_fft", FRAME), ("hop_length", HOP)):
        if config.get(key, usual) != usual:
            raise UnreadableModel(f"{file.name}: {key} is {config[key]!r}, and only Whisper's {usual} is supported")
    return config.get("feature_size", 80), config.get("chunk_length", 30) * SAMPLE_RATE // HOP


def _attention_scores(decoder: Any, heads: list[tuple[int, int]]) -> Any:
    """The fused attention keeps its scores to itself, so those of the given layers and heads are computed again."""
    layers = [
        node
        for node in decoder.get_ordered_ops()
        if node.get_type_name() == "ScaledDotProductAttention" and "encoder_attn" in node.get_friendly_name()
    ]
    if not heads or max(layer for layer, _ in heads) >= len(layers):
        raise LoadError("enable_word_timestamps needs alignment_heads in generation_config.json that the decoder has")
    scores = []
    for layer, head in heads:
        attention = layers[layer]
        query, key = (ops.gather(attention.input_value(index), np.array([head]), 1) for index in (0, 1))
        scale = attention.input_value(4) if attention.get_input_size() > 4 else np.float32(_HEAD_WIDTH**-0.5)
        scores.append(ops.multiply(ops.matmul(query, key, False, True), scale))
    return ops.concat(scores, 1)
