"""Speech into text with Whisper, and text into speech."""

import unicodedata
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from corkage.errors import InferenceFailed, InvalidField, TooLong
from corkage.tasks.genai.callers import Caller, SerialEngine
from corkage.tasks.genai.messages import Launch, Speech, SpeechOrder
from corkage.tasks.genai.whisper.messages import Transcript, TranscriptionOrder
from corkage.tasks.genai.whisper.network import Network
from corkage.tasks.genai.whisper.transcription import Transcription
from corkage.tasks.genai.whisper.vocabulary import WhisperVocabulary

# No vocabulary has this character for private use, so its tokens show what becomes of an unknown one.
_UNKNOWN_CHARACTER = "\U0010fffd"


class WhisperEngine(SerialEngine):
    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        self._vocabulary = WhisperVocabulary(launch.path)
        self._network = Network(launch, properties, self._vocabulary.alignment_heads)
        self.traits = {"languages": list(self._vocabulary.languages)}

    def answer(self, request: TranscriptionOrder, caller: Caller) -> Transcript:
        def check_in() -> None:
            if caller.has_left():
                raise InferenceFailed("The transcription was given up")

        transcription = Transcription(request, self._network, self._vocabulary, check_in)
        for text in transcription.run():
            caller.send(text)
        return transcription.transcript


def _is_spoken(character: str) -> bool:
    """Letters, digits and the signs that are read as words are spoken, while quotes, brackets and emoji are not."""
    return character.isalnum() or unicodedata.category(character) in ("Sc", "Sm") or character in "%&@#°"


def _check_text(text: str, tokenizer: genai.Tokenizer, most_tokens: int) -> None:
    def tokens(part: str) -> list[int]:
        return list(tokenizer.encode(part).input_ids.data[0])

    # The pipeline would find this out only in mid-run.
    if (length := len(tokens(text))) > most_tokens:
        raise TooLong(f"The input is too long - Expected: at most {most_tokens} tokens; Actual: {length}", "input")
    # SpeechT5 has no tokens for digits, and would pass over a number in silence.
    unknown = tokens(_UNKNOWN_CHARACTER)
    for character in filter(_is_spoken, dict.fromkeys(text)):
        if tokens(character) == unknown:
            advice = "Write numbers and signs as words, in letters that it knows"
            raise InvalidField.of("input", f"The model cannot say {character!r}. {advice}")


class SpeechEngine(SerialEngine):
    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        self._pipeline = genai.Text2SpeechPipeline(launch.path, str(launch.target), **properties)
        self._longest_text = launch.settings.max_length
        self._tokenizer = genai.Tokenizer(launch.path, ENABLE_MMAP=False) if self._longest_text else None
        self.traits = {"voice_shape": tuple(self._pipeline.get_speaker_embedding_shape())}

    def answer(self, request: SpeechOrder, caller: Caller) -> Speech:
        if self._tokenizer and self._longest_text:
            _check_text(request.text, self._tokenizer, self._longest_text)
        voice = None if request.voice is None else ov.Tensor(request.voice.copy())
        result = self._pipeline.generate(request.text, voice, **request.options)
        return Speech(np.array(result.speeches[0].data).ravel(), result.output_sample_rate)
