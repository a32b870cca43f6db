"""Speech in, text out, with Whisper."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

from corkage.engines.genai.messages import Started, TimedText, Transcript, TranscriptionRequest
from corkage.errors import InvalidField, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.servables.generation.audio_files import LONGEST_SECONDS, read_audio
from corkage.servables.generation.servable import Exchange, GenerativeServable

_SAMPLE_RATE = 16_000
_LEAST_TEMPERATURE = 1e-5
_LONGEST_PROMPT_CHARACTERS = 2**13


class TranscriptionOptions(NamedTuple):
    translates: bool
    language: str | None
    prompt: str | None
    temperature: float
    times_words: bool


class Transcription(NamedTuple):
    transcript: Transcript
    seconds: float


class Transcriber(GenerativeServable):
    async def transcribe(
        self, file: bytes, options: TranscriptionOptions, memory: ByteReservation
    ) -> AsyncGenerator[str | Transcription, None]:
        """Pieces of the text as they are made, and then the whole."""
        config = self._config(options)
        samples = await asyncio.to_thread(read_audio, file, _SAMPLE_RATE, memory)
        seconds, exchange = len(samples) / _SAMPLE_RATE, Exchange(TranscriptionRequest(samples, config), samples.nbytes)
        async with aclosing(self.replies(exchange)) as replies:
            async for reply in replies:
                if isinstance(reply, Transcript):
                    break
                if not isinstance(reply, Started):
                    yield reply
        segments, words = ([_within(each, seconds) for each in timed] for timed in (reply.segments, reply.words))
        yield Transcription(reply._replace(text=reply.text.strip(), segments=segments, words=words), seconds)

    def _config(self, options: TranscriptionOptions) -> dict[str, Any]:
        # Without times, the library cuts a long recording every 30 seconds, even in the middle of a word.
        config: dict[str, Any] = {"return_timestamps": True}
        languages = self._traits["languages"]
        language = options.language and options.language.lower().replace("_", "-").partition("-")[0]
        if language and language not in (languages or ["en"]):
            detail = f"Expected: one of {', '.join(languages or ['en'])}; Actual: {short_repr(options.language)}"
            raise InvalidField(f"Invalid language - {detail}", "language")
        if languages:
            config["task"] = "translate" if options.translates else "transcribe"
            config |= {"language": f"<|{language}|>"} if language else {}
        elif options.translates:
            raise InvalidField("Invalid model - it knows only English, and so cannot translate", "model")
        if options.times_words:
            if not self._settings.enable_word_timestamps:
                field = "timestamp_granularities"
                raise InvalidField(f"Invalid {field} - words need the model's setting enable_word_timestamps", field)
            config["word_timestamps"] = True
        if options.prompt:
            if len(options.prompt) > _LONGEST_PROMPT_CHARACTERS:
                detail = f"Expected: at most {_LONGEST_PROMPT_CHARACTERS} characters; Actual: {len(options.prompt)}"
                raise InvalidField(f"Invalid prompt - {detail}", "prompt")
            config["initial_prompt"] = options.prompt
        if options.temperature >= _LEAST_TEMPERATURE:
            config |= {"do_sample": True, "temperature": options.temperature, "rng_seed": secrets.randbits(32)}
        return config

    def describe_task(self) -> dict[str, Any]:
        return super().describe_task() | {"max_seconds": LONGEST_SECONDS, "languages": self._traits["languages"]}


def _within(timed: TimedText, seconds: float) -> TimedText:
    """A segment that is cut off has the end -1, and Whisper may put others past the recording's end."""
    end = seconds if timed.end < 0 else min(timed.end, seconds)
    return TimedText(round(min(timed.start, end), 3), round(end, 3), timed.text)
