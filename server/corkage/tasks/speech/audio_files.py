"""Audio files into samples, and samples into audio files, with FFmpeg."""

import io
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any, Literal

import numpy as np

from corkage.errors import InvalidField, TooLarge
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.turns import Interruptible
from corkage.tasks.speech.channel_mixer import ChannelMixer
from corkage.tasks.speech.cut_recordings import is_cut_short
from corkage_client.wire.datatypes import Array

AudioFormat = Literal["wav", "flac", "mp3", "opus", "aac", "pcm"]

LONGEST_SECONDS = 1800
# FFmpeg also knows playlists, which would make it open whatever files and URLs they name.
_READING = {"format_whitelist": "wav,w64,aiff,mp3,flac,ogg,aac,mov,matroska", "protocol_whitelist": "none"}
# This bounds the work for a small file of silence. It is eight channels at 192 kHz.
_MOST_SAMPLES_A_SECOND = 8 * 192_000
_MOST_CHANNELS = 64
# The samples are copied twice on their way to the model's process.
_COPIES = 3
# This covers the decoder's largest frame, and a second of sound as it is resampled and mixed.
_WORKING_BYTES_A_CHANNEL = 2**20
# Sums of larger samples would not be finite.
_WILDEST_SAMPLE = 1e36
# FFmpeg may guess their lengths from their first frames, and be wrong by many times.
_GUESSED_LENGTHS = ("mp3", "aac")
# A header may count the silence that an encoder has added.
_PADDING_SECONDS = 0.5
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
    "aac": ("adts", "aac", None),
    # Raw samples do not tell their rate, and OpenAI's clients assume this one.
    "pcm": ("s16le", "pcm_s16le", 24_000),
}


def read_audio(content: bytes, sample_rate: int, memory: ByteReservation) -> Interruptible[Array]:
    """One channel at the given rate, on the file's own scale."""
    # Only a server with a speech model has this library.
    import av

    if (yield from is_cut_short(content)):
        raise _cut_short()
    samples, length = bytearray(), 0
    try:
        with av.open(io.BytesIO(content), "r", options=_READING, metadata_errors="replace") as file:
            for piece in _mixed(_frames(file, is_counted=content.startswith(_COUNTED)), sample_rate, memory):
                if piece is not None:
                    if (length := length + len(piece)) > LONGEST_SECONDS * sample_rate:
                        raise _too_long("more")
                    memory.take(_COPIES * piece.nbytes)
                    samples += piece.data
                yield
    except (av.FFmpegError, ValueError, OSError):
        raise InvalidField.of(
            "file", "Expected: WAV, MP3, FLAC, Ogg, M4A or WebM; Actual: another format, or a damaged file"
        ) from None
    if not length:
        raise InvalidField.of("file", "it holds no sound")
    return np.frombuffer(samples, np.float32)


def _frames(file: Any, *, is_counted: bool) -> Iterator[Any]:
    import av

    if not file.streams.audio:
        return
    stream, bad_packets, samples = file.streams.audio[0], 0, 0
    seconds = (stream.duration or 0) * stream.time_base
    stated = seconds or (file.duration or 0) / av.time_base
    if stated > LONGEST_SECONDS + _PADDING_SECONDS and file.format.name not in _GUESSED_LENGTHS:
        raise _too_long(f"{float(stated):.0f} s")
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
    if is_counted and samples < seconds * stream.rate:
        raise _cut_short()


def _mixed(frames: Iterator[Any], sample_rate: int, memory: ByteReservation) -> Iterator[Array | None]:
    """Pieces of the one channel, and None after each frame, since many may go into a piece."""
    import av

    # The rate and the channels may change where one recording was appended to another.
    for (rate, channels, *_), run in groupby(frames, _kind_of):
        if not 1000 <= rate * channels <= _MOST_SAMPLES_A_SECOND or channels > _MOST_CHANNELS:
            expected = f"1000 to {_MOST_SAMPLES_A_SECOND} samples a second, in up to {_MOST_CHANNELS} channels"
            raise InvalidField.of("file", f"Expected: {expected}; Actual: {channels} times {rate}")
        resampler, mixer = av.AudioResampler("flt", rate=sample_rate, frame_size=sample_rate), ChannelMixer(channels)
        with memory.part() as working:
            working.take(_WORKING_BYTES_A_CHANNEL * channels)
            for frame in chain(run, [None]):
                for second in resampler.resample(frame):
                    if not np.abs(piece := second.to_ndarray().reshape(-1, channels)).max() < _WILDEST_SAMPLE:
                        raise InvalidField.of("file", "some of its samples are not finite numbers")
                    yield mixer.mix(piece)
                yield None


def _kind_of(frame: Any) -> tuple[int, int, str, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.layout.name, frame.format.name


def write_audio(samples: Array, sample_rate: int, audio_format: AudioFormat) -> Interruptible[bytes]:
    import av

    container, codec, needed_rate = _WRITERS[audio_format]
    with av.open(written := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, needed_rate or sample_rate, layout="mono")
        for start in range(0, len(samples), sample_rate):
            second = samples[None, start : start + sample_rate].clip(-1, 1).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(second, "flt", "mono")
            frame.sample_rate, frame.pts = sample_rate, start
            file.mux(stream.encode(frame))
            yield
        file.mux(stream.encode(None))
    return written.getvalue()


def _too_long(actual: str) -> TooLarge:
    return TooLarge(f"The recording is too long - Expected: at most {LONGEST_SECONDS} s; Actual: {actual}")


def _cut_short() -> InvalidField:
    return InvalidField.of("file", "it is cut short or damaged, so a part of its sound is missing; send the whole file")
