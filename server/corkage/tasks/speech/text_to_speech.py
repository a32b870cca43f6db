"""Text in, speech out."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from corkage.config.model_settings import ModelSettings
from corkage.config.task_settings import SpeechSettings
from corkage.devices.targets import Target
from corkage.errors import InvalidField, LoadError, UnreadableModel, short_repr
from corkage.runtime.threads import run_blocking
from corkage.tasks.genai.messages import Speech, SpeechOrder
from corkage.tasks.generative import GenerativeLoadSpec, GenerativeServable, OpenOrder, Prepared
from corkage.tasks.model_folder import VOICES, read_config
from corkage.tasks.speech.audio_files import AudioFormat, write_audio
from corkage_client.wire.datatypes import Array


def _read_voices(folder: Path, settings: SpeechSettings) -> dict[str, bytes]:
    """Each speaker embedding is little-endian FP32."""
    files = {path.stem: path for path in sorted(folder.glob(f"{VOICES}/*.bin"))}
    files |= {name: folder / path for name, path in (settings.voices or {}).items()}
    try:
        return {name: path.read_bytes() for name, path in files.items()}
    except OSError as error:
        raise UnreadableModel(f"the voice {error.filename}: {error.strerror}") from None


class Speaker(GenerativeServable):
    @staticmethod
    async def prepare(main_file: Path, settings: ModelSettings, target: Target, private: Path) -> Prepared:
        voices = await run_blocking(lambda: _read_voices(main_file.parent, settings))
        config = await run_blocking(lambda: read_config(main_file.parent))
        return Prepared(settings.model_copy(update={"max_length": config.max_text_positions}), voices)

    def __init__(self, spec: GenerativeLoadSpec) -> None:
        super().__init__(spec)
        shape, self._voices = self._traits["voice_shape"], dict[str, Array]()
        for name, content in spec.recipe.items():
            if len(content) != (size := 4 * math.prod(shape)):
                raise LoadError(f"the voice {name!r} has {len(content)} bytes, but the model takes {size}, as FP32")
            self._voices[name] = np.frombuffer(content, "<f4").reshape(shape)
        # Only SpeechT5 limits the length of a text. It also speaks only English, and at one speed.
        self._is_speecht5 = bool(spec.settings.max_length)
        self._speeds = (1, 1) if self._is_speecht5 else (spec.settings.speed_min or 0.25, spec.settings.speed_max or 4)

    async def speak(
        self, text: str, voice: str | None, language: str | None, speed: float, audio_format: AudioFormat
    ) -> bytes:
        if not self._speeds[0] <= speed <= self._speeds[1]:
            speeds = " to ".join(dict.fromkeys(f"{each:g}" for each in self._speeds))
            raise InvalidField.of("speed", f"Expected: {speeds} for this model; Actual: {speed:g}")
        if self._is_speecht5 and language and not language.lower().startswith("en"):
            raise InvalidField.of("language", f"Expected: en; Actual: {short_repr(language)}")
        options = {} if self._is_speecht5 else {"speed": speed} | ({"language": language} if language else {})
        speech = await self._last_reply(OpenOrder(SpeechOrder(text, self._voice(voice), options)), Speech)
        return await self.turns.run(write_audio(speech.samples, speech.sample_rate, audio_format))

    def _voice(self, name: str | None) -> Array | None:
        # OpenAI's clients have to name a voice, so a model that has only its own takes any name.
        if not self._voices or (not name and self._is_speecht5):
            return None
        if name and name not in self._voices:
            detail = f"Expected: one of {', '.join(self._voices)}; Actual: {short_repr(name)}"
            raise InvalidField.of("voice", detail)
        return self._voices[name or next(iter(self._voices))]

    def describe_task(self) -> dict[str, Any]:
        return super().describe_task() | {"voices": list(self._voices)}
