"""What the server and Whisper's process tell each other. Times are seconds from the recording's start."""

from typing import NamedTuple

from corkage_client.wire.datatypes import Array

SAMPLE_RATE = 16_000


class TranscriptionOptions(NamedTuple):
    translates: bool
    # These are the languages that may be spoken. If it is empty, any may be.
    languages: list[str]
    prompt: str
    keywords: list[str]
    temperature: float
    times_words: bool


class TranscriptionOrder(NamedTuple):
    samples: Array
    options: TranscriptionOptions


class Word(NamedTuple):
    word: str
    start: float
    end: float


class TimedText(NamedTuple):
    """The fields have OpenAI's names. All from `seek` on describe the window in which the segment was heard."""

    start: float
    end: float
    text: str
    tokens: list[int]
    # This is the window's start, in hundredths of a second.
    seek: int
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcript(NamedTuple):
    """The last reply to a transcription. Pieces of its text come before it, as strings."""

    # A recording without speech has none, unless the request or the model allows only one.
    language: str | None
    segments: list[TimedText]
    words: list[Word]
    seconds: float

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()
