"""Audio files into samples, and samples into audio files, with FFmpeg."""

import io
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any, Literal

import numpy as np

from corkage.errors import InvalidField, TooLarge
from corkage.runtime.byte_budget import ByteReservation
from corkage.servables.generation.wav_header import lacks_samples
from corkage_client.wire.datatypes import Array

AudioFormat = Literal["wav", "flac", "mp3", "opus", "pcm"]

LONGEST_SECONDS = 1800
# FFmpeg also knows playlists, which would make it open whatever files and URLs they name.
_READING = {"format_whitelist": "wav,w64,aiff,mp3,flac,ogg,aac,mov,matroska", "protocol_whitelist": "none"}
# This bounds the work for a small file of silence. It is eight channels at 192 kHz.
_MOST_SAMPLES_A_SECOND = 8 * 192_000
# A tag between two joined files is a packet that cannot be decoded.
_MOST_BAD_PACKETS = 8
# These cannot be joined, so in them such a packet is sound that is lost.
_ONE_RECORDING = ("flac", "mov")
# Their headers give the exact number of samples, unless they were written to a pipe. The last is WAV for large files.
_COUNTED = (b"fLaC", b"FORM", b"RF64")
# Each format has FFmpeg's names for its container and its codec, and the rate that it needs, if any.
_WRITERS: dict[AudioFormat, tuple[str, str, int | None]] = {
    "wav": ("wav", "pcm_s16le", None),
    "flac": ("flac", "flac", None),
    "mp3": ("mp3", "libmp3lame", None),
    "opus": ("ogg", "libopus", 48_000),
    # Raw samples do not tell their rate, and OpenAI's clients assume this one.
    "pcm": ("s16le", "pcm_s16le", 24_000),
}


def read_audio(content: bytes, sample_rate: int, memory: ByteReservation) -> Array:
    """The mean of the channels at the given rate, within -1 and 1. Blocks."""
    # Only a server with a speech model has this library.
    import av

    if lacks_samples(content):
        raise _cut_short()
    pieces, length = [], 0
    try:
        with av.open(io.BytesIO(content), "r", options=_READING, metadata_errors="replace") as file:
            for frame in _resampled(_frames(file, is_counted=content.startswith(_COUNTED)), sample_rate):
                pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
                if (length := length + frame.samples) > LONGEST_SECONDS * sample_rate:
                    raise TooLarge(f"The recording is too long - Expected: at most {LONGEST_SECONDS} s; Actual: more")
                # The samples are copied once more here, and once as they are sent to the model.
                memory.take(3 * pieces[-1].nbytes)
    except (av.FFmpegError, ValueError, OSError):
        raise _invalid(
            "Expected: WAV, MP3, FLAC, Ogg, M4A or WebM; Actual: another format, or a damaged file"
        ) from None
    if not length:
        raise _invalid("it holds no sound")
    samples = np.concatenate(pieces)
    if not np.isfinite(peak := np.abs(samples).max()):
        raise _invalid("some of its samples are not finite numbers")
    # Some programs write floats on the scale of 16-bit integers.
    return samples / peak if peak > 1 else samples


def _frames(file: Any, *, is_counted: bool) -> Iterator[Any]:
    import av

    if not file.streams.audio:
        return
    stream, bad_packets, samples = file.streams.audio[0], 0, 0
    for packet in file.demux(stream):
        try:
            for frame in packet.decode():
                samples += frame.samples
                yield frame
        except av.InvalidDataError:
            if file.format.name.startswith(_ONE_RECORDING):
                raise _cut_short() from None
            if (bad_packets := bad_packets + 1) > _MOST_BAD_PACKETS:
                raise
    if is_counted and samples < (stream.duration or 0) * stream.time_base * stream.rate:
        raise _cut_short()


def _resampled(frames: Iterator[Any], sample_rate: int) -> Iterator[Any]:
    import av

    # The rate and the channels may change where one recording was appended to another.
    for (rate, channels, *_), run in groupby(frames, _kind_of):
        if not 1000 <= rate * channels <= _MOST_SAMPLES_A_SECOND:
            detail = f"Expected: 1000 to {_MOST_SAMPLES_A_SECOND} samples a second; Actual: {channels} times {rate}"
            raise _invalid(detail)
        resampler = av.AudioResampler("flt", rate=sample_rate)
        for frame in chain(run, [None]):
            yield from resampler.resample(frame)


def _kind_of(frame: Any) -> tuple[int, int, str, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.layout.name, frame.format.name


def write_audio(samples: Array, sample_rate: int, audio_format: AudioFormat) -> bytes:
    import av

    container, codec, needed_rate = _WRITERS[audio_format]
    frame = av.AudioFrame.from_ndarray(samples.clip(-1, 1).astype(np.float32)[None], "flt", "mono")
    frame.sample_rate, frame.pts = sample_rate, 0
    with av.open(written := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, needed_rate or sample_rate, layout="mono")
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return written.getvalue()


def _cut_short() -> InvalidField:
    return _invalid("it is cut short or damaged, so a part of its sound is missing; send the whole file")


def _invalid(detail: str) -> InvalidField:
    return InvalidField(f"Invalid file - {detail}", "file")
