"""Speech into text with Whisper, and text into speech."""

from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from corkage.engines.genai.callers import Caller, SerialEngine
from corkage.engines.genai.messages import Launch, Speech, SpeechRequest, TimedText, Transcript, TranscriptionRequest
from corkage.errors import TooLong

# The library cannot take the spectrum of fewer samples, and fills its window of 30 seconds with silence anyway.
_FEWEST_SAMPLES = 400


class WhisperEngine(SerialEngine):
    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        words = {"word_timestamps": True} if launch.settings.enable_word_timestamps else {}
        self._pipeline = genai.WhisperPipeline(launch.path, str(launch.target), **properties, **words)
        config = self._pipeline.get_generation_config()
        # Whisper keeps half of its context for the answer.
        self._longest_prompt = config.max_length // 2 - 1
        languages = sorted(name.strip("<|>") for name in config.lang_to_id) if config.is_multilingual else []
        self.traits = {"languages": languages}

    def answer(self, request: TranscriptionRequest, caller: Caller) -> Transcript:
        def send_piece(text: str) -> Any:
            caller.send(text)
            return genai.StreamingStatus.CANCEL if caller.has_left() else genai.StreamingStatus.RUNNING

        if prompt := request.options.get("initial_prompt"):
            _check_length(self._pipeline.get_tokenizer(), prompt, self._longest_prompt, "prompt")
        samples = np.pad(request.samples, (0, max(0, _FEWEST_SAMPLES - len(request.samples))))
        result = self._pipeline.generate(samples, streamer=send_piece, **request.options)
        segments = [TimedText(each.start_ts, each.end_ts, each.text) for each in result.chunks or ()]
        words = [TimedText(each.start_ts, each.end_ts, each.word) for each in result.words or ()]
        return Transcript(result.texts[0], result.language, segments, words)


class SpeechEngine(SerialEngine):
    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        self._pipeline = genai.Text2SpeechPipeline(launch.path, str(launch.target), **properties)
        self._longest_text = launch.settings.max_length
        self._tokenizer = genai.Tokenizer(launch.path, ENABLE_MMAP=False) if self._longest_text else None
        self.traits = {"voice_shape": tuple(self._pipeline.get_speaker_embedding_shape())}

    def answer(self, request: SpeechRequest, caller: Caller) -> Speech:
        if self._longest_text:
            _check_length(self._tokenizer, request.text, self._longest_text, "input")
        voice = None if request.voice is None else ov.Tensor(request.voice.copy())
        result = self._pipeline.generate(request.text, voice, **request.options)
        return Speech(np.array(result.speeches[0].data).ravel(), result.output_sample_rate)


def _check_length(tokenizer: Any, text: str, most: int, field: str) -> None:
    """The pipelines find this out only in mid-run."""
    if (length := tokenizer.encode(text).input_ids.size) > most:
        raise TooLong(f"The {field} is too long - Expected: at most {most} tokens; Actual: {length}", field)
