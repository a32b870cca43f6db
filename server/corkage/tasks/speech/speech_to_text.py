"""Speech in, text out, with Whisper."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from corkage.errors import InvalidField, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.tasks.genai.messages import Started
from corkage.tasks.genai.whisper.messages import SAMPLE_RATE, Transcript, TranscriptionOptions, TranscriptionOrder
from corkage.tasks.generative import GenerativeServable, OpenOrder
from corkage.tasks.speech.audio_files import LONGEST_SECONDS, read_audio

# Whisper reads only the last 223 tokens of a prompt, and no ordinary text has as many characters in those.
_PROMPT_CHARACTERS = 2**12


class Transcriber(GenerativeServable):
    async def transcribe(
        self, file: bytes, options: TranscriptionOptions, memory: ByteReservation
    ) -> AsyncGenerator[str | Transcript, None]:
        """Pieces of the text as they are made, and then the whole."""
        if options.translates and not self._traits["languages"]:
            raise InvalidField.of("model", "it knows only English, and so cannot translate")
        if options.times_words and not self._settings.enable_word_timestamps:
            raise InvalidField.of("timestamp_granularities", "words need the model's setting enable_word_timestamps")
        options = options._replace(prompt=options.prompt.strip()[-_PROMPT_CHARACTERS:])
        samples = await self.turns.run(read_audio(file, SAMPLE_RATE, memory))
        async with aclosing(self.replies(OpenOrder(TranscriptionOrder(samples, options), samples.nbytes))) as replies:
            while not isinstance(reply := await anext(replies), Transcript):
                if not isinstance(reply, Started):
                    yield reply
        yield reply

    def known_language(self, tag: str, field: str) -> str:
        """Whisper's code for a tag such as pt-BR."""
        known = self._traits["languages"] or ["en"]
        if (language := tag.lower().replace("_", "-").partition("-")[0]) not in known:
            detail = f"Expected: one of {', '.join(known)}; Actual: {short_repr(tag)}"
            raise InvalidField.of(field, detail)
        return language

    def describe_task(self) -> dict[str, Any]:
        return super().describe_task() | {"max_seconds": LONGEST_SECONDS, "languages": self._traits["languages"]}
