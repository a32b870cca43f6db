"""Speech into text with Whisper, and text into speech."""

from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from corkage.engines.genai.callers import Caller, SerialEngine
from corkage.engines.genai.messages import Launch, Speech, SpeechRequest
from corkage.engines.genai.whisper.messages import Transcript, TranscriptionRequest
from corkage.engines.genai.whisper.network import Network
from corkage.engines.genai.whisper.transcription import Transcription
from corkage.engines.genai.whisper.vocabulary import Vocabulary
from corkage.errors import InferenceFailed, TooLong


class WhisperEngine(SerialEngine):
    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        self._vocabulary = Vocabulary(launch.path)
        self._network = Network(launch, properties, self._vocabulary.alignment_heads)
        self.traits = {"languages": list(self._vocabulary.languages)}

    def answer(self, request: TranscriptionRequest, caller: Caller) -> Transcript:
        def check_in() -> None:
            if caller.has_left():
                raise InferenceFailed("The transcription was given up")

        transcription = Transcription(request, self._network, self._vocabulary, check_in)
        for text in transcription.run():
            caller.send(text)
        return transcription.transcript


class SpeechEngine(SerialEngine):
    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        self._pipeline = genai.Text2SpeechPipeline(launch.path, str(launch.target), **properties)
        self._longest_text = launch.settings.max_length
        self._tokenizer = genai.Tokenizer(launch.path, ENABLE_MMAP=False) if self._longest_text else None
        self.traits = {"voice_shape": tuple(self._pipeline.get_speaker_embedding_shape())}

    def answer(self, request: SpeechRequest, caller: Caller) -> Speech:
        # The pipeline would find this out only in mid-run.
        if self._tokenizer and (length := self._tokenizer.encode(request.text).input_ids.size) > self._longest_text:
            detail = f"Expected: at most {self._longest_text} tokens; Actual: {length}"
            raise TooLong(f"The input is too long - {detail}", "input")
        voice = None if request.voice is None else ov.Tensor(request.voice.copy())
        result = self._pipeline.generate(request.text, voice, **request.options)
        return Speech(np.array(result.speeches[0].data).ravel(), result.output_sample_rate)
