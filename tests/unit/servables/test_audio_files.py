"""Recordings as programs really save them."""

import io

import av
import numpy as np
import pytest
import soundfile

from corkage.errors import InvalidField
from corkage.runtime.byte_budget import UNCOUNTED
from corkage.servables.generation.audio_files import read_audio

PITCH = 440


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * PITCH * np.arange(rate * seconds) / rate)


def saved(kind, rate=22050, channels=1, samples=None, **options):
    samples = tone(rate) if samples is None else samples
    soundfile.write(file := io.BytesIO(), np.repeat(samples[:, None], channels, 1), rate, format=kind, **options)
    return file.getvalue()


def patched(content, at, patch):
    return content[:at] + patch + content[at + len(patch) :]


def recorded(container, codec):
    frame = av.AudioFrame.from_ndarray(np.float32([tone(48000)]), "flt", "mono")
    frame.sample_rate, frame.pts = 48000, 0
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, 48000, layout="mono")
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def without_length_header():
    """Its noisy start has a high bit rate, from which a reader would guess too short a length."""
    samples = np.concatenate([np.random.default_rng(0).normal(0, 0.1, 2205), tone(22050, 4)])
    whole = saved("MP3", samples=samples, bitrate_mode="VARIABLE", compression_level=0.2)
    return whole[whole.find(whole[:2], whole.find(b"Xing") + 100) :]


RECORDINGS = {
    "a telephone's WAV": (1, lambda: saved("WAV", 8000, subtype="ULAW")),
    "24 bits in 6 channels": (1, lambda: saved("WAV", 96000, 6, subtype="PCM_24")),
    "12 channels": (1, lambda: saved("WAV", 48000, 12)),
    "floats on the scale of integers": (1, lambda: saved("WAV", samples=tone(22050) * 32767, subtype="FLOAT")),
    "a WAV from a pipe": (1, lambda: patched(saved("WAV"), 40, b"\xff" * 4)),
    "a WAV from sox's pipe": (1, lambda: patched(saved("WAV"), 40, (0x7FFFF000).to_bytes(4, "little"))),
    "an RF64": (1, lambda: saved("RF64")),
    "an AIFF": (1, lambda: saved("AIFF")),
    "a FLAC with a tag at its end": (1, lambda: saved("FLAC") + b"TAG" + bytes(125)),
    "a WAV that was never closed": (1, lambda: patched(saved("WAV"), 40, bytes(4))),
    "a FLAC from a pipe": (1, lambda: patched(saved("FLAC"), 22, bytes(4))),
    "an MP3 without its length": (4.1, without_length_header),
    "two MP3s in one file": (2, lambda: saved("MP3", 44100, 2) * 2),
    "two Ogg streams in one file": (2, lambda: saved("OGG") + saved("OGG")),
    "a browser's WebM": (1, lambda: recorded("webm", "libopus")),
    "a phone's M4A": (1, lambda: recorded("ipod", "aac")),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_keeps_its_length_and_its_pitch(name):
    seconds, make = RECORDINGS[name]
    samples = read_audio(make(), 16000, UNCOUNTED)
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.15)
    assert np.abs(np.fft.rfft(samples[-12000:-4000])).argmax() * 2 == PITCH
    assert 0.4 < np.abs(samples).max() <= 1


@pytest.mark.parametrize("name", ["a telephone's WAV", "12 channels", "an RF64", "an AIFF", "a FLAC from a pipe"])
def test_a_recording_that_is_cut_short_is_refused(name):
    with pytest.raises(InvalidField, match="cut short"):
        read_audio(RECORDINGS[name][1]()[:-100], 16000, UNCOUNTED)


def test_so_is_a_flac_that_ends_between_two_frames():
    whole = saved("FLAC")
    with pytest.raises(InvalidField, match="cut short"):
        read_audio(whole[: whole.rindex(b"\xff\xf8")], 16000, UNCOUNTED)
