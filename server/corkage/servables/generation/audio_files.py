"""Audio files into samples, and samples into audio files."""

import io
from typing import Literal

import numpy as np

from corkage.errors import InvalidField, TooLarge
from corkage.runtime.byte_budget import ByteReservation
from corkage_client.wire.datatypes import Array

AudioFormat = Literal["wav", "flac", "mp3", "opus", "pcm"]

LONGEST_SECONDS = 1800
_BLOCK_SAMPLES = 2**18
# Each format has libsndfile's names for its container and its encoding, and the rate that it needs, if any.
_WRITERS: dict[AudioFormat, tuple[str, str, int | None]] = {
    "wav": ("WAV", "PCM_16", None),
    "flac": ("FLAC", "PCM_16", None),
    "mp3": ("MP3", "MPEG_LAYER_III", None),
    "opus": ("OGG", "OPUS", 24_000),
    # Raw samples do not tell their rate, and OpenAI's clients assume this one.
    "pcm": ("RAW", "PCM_16", 24_000),
}
_LOWEST_RATE, _HIGHEST_RATE = 1_000, 768_000


def read_audio(content: bytes, sample_rate: int, memory: ByteReservation) -> Array:
    """The mean of the channels at the given rate. Blocks."""
    import soundfile
    import soxr

    pieces, frames = [], 0
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            if not _LOWEST_RATE <= file.samplerate <= _HIGHEST_RATE:
                raise _invalid(f"Expected: {_LOWEST_RATE} to {_HIGHEST_RATE} Hz; Actual: {file.samplerate}")
            # A file that was written as a stream states no length, which reads as a huge one.
            if file.frames < 2**62:
                _check_duration(file.frames / file.samplerate)
            resampler = soxr.ResampleStream(file.samplerate, sample_rate, 1)
            while len(block := file.read(max(1, _BLOCK_SAMPLES // file.channels), "float32", always_2d=True)):
                _check_duration((frames := frames + len(block)) / file.samplerate)
                if not np.isfinite(block).all():
                    raise _invalid("some of its samples are not finite numbers")
                pieces.append(resampler.resample_chunk(block.mean(axis=1)))
                # The samples are copied once more here, and once as they are sent to the model.
                memory.take(3 * pieces[-1].nbytes)
    except soundfile.LibsndfileError as error:
        raise _invalid(f"Expected: WAV, MP3, FLAC or Ogg; Actual: {error.error_string.rstrip('.')}") from None
    if not frames:
        raise _invalid("it holds no sound")
    return np.concatenate([*pieces, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])


def write_audio(samples: Array, sample_rate: int, audio_format: AudioFormat) -> bytes:
    import soundfile
    import soxr

    container, encoding, needed_rate = _WRITERS[audio_format]
    if needed_rate:
        samples, sample_rate = soxr.resample(samples, sample_rate, needed_rate), needed_rate
    soundfile.write(file := io.BytesIO(), samples.clip(-1, 1), sample_rate, encoding, format=container)
    return file.getvalue()


def _check_duration(seconds: float) -> None:
    if seconds > LONGEST_SECONDS:
        raise TooLarge(f"The recording is too long - Expected: at most {LONGEST_SECONDS} s; Actual: {seconds:.0f} s")


def _invalid(detail: str) -> InvalidField:
    return InvalidField(f"Invalid file - {detail}", "file")
