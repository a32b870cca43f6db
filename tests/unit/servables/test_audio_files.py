"""Recordings as programs really save them."""

import io

import av
import numpy as np
import pytest
import soundfile

from corkage.errors import InvalidField, TooLarge, TooManyBytes
from corkage.runtime.byte_budget import UNCOUNTED, ByteBudget, ByteReservation
from corkage.runtime.turns import at_once
from corkage.tasks.speech.audio_files import read_audio

PITCH = 440


def read(content, memory=UNCOUNTED):
    return at_once(read_audio(content, 16000, memory))


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * PITCH * np.arange(rate * seconds) / rate)


def saved(kind, rate=22050, channels=1, samples=None, **options):
    samples = tone(rate) if samples is None else samples
    soundfile.write(file := io.BytesIO(), np.repeat(samples[:, None], channels, 1), rate, format=kind, **options)
    return file.getvalue()


def patched(content, at, patch):
    return content[:at] + patch + content[at + len(patch) :]


def recorded(container, codec, **options):
    frame = av.AudioFrame.from_ndarray(np.float32([tone(48000)]), "flt", "mono")
    frame.sample_rate, frame.pts = 48000, 0
    with av.open(file := io.BytesIO(), "w", container, options=options) as output:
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
    "a WebM of open size": (1, lambda: recorded("webm", "libopus", live="1")),
    "a WebM that ends with the first byte of a block": (1, lambda: recorded("webm", "libopus", live="1") + b"\xa3"),
    "a browser's MP4": (1, lambda: recorded("mp4", "aac", movflags="frag_keyframe+empty_moov")),
    "an M4A with a phone's own data at its end": (1, lambda: recorded("ipod", "aac") + b"\0\1\2\3SEFT" + bytes(20)),
    "bare AAC": (1, lambda: recorded("adts", "aac")),
    "an Ogg Opus": (1, lambda: recorded("ogg", "libopus")),
    "an MP3 with tags at both ends": (1, lambda: recorded("mp3", "libmp3lame") + b"TAG" + bytes(125)),
    "an MP3 at 8 kHz": (1, lambda: saved("MP3", 8000)),
    "a phone's M4A": (1, lambda: recorded("ipod", "aac")),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_keeps_its_length_and_its_pitch(name):
    seconds, make = RECORDINGS[name]
    samples = read(make())
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.15)
    assert np.abs(np.fft.rfft(samples[-12000:-4000])).argmax() * 2 == PITCH
    assert np.abs(samples).max() > 0.4


@pytest.mark.parametrize("cut", [333, 1000])
@pytest.mark.parametrize(
    "name",
    [
        *("a telephone's WAV", "12 channels", "an RF64", "an AIFF", "a FLAC from a pipe", "an MP3 without its length"),
        *("an MP3 with tags at both ends", "an MP3 at 8 kHz", "two Ogg streams in one file", "an Ogg Opus", "bare AAC"),
        *("a browser's WebM", "a WebM of open size", "a browser's MP4", "a phone's M4A"),
    ],
)
def test_a_recording_that_is_cut_short_is_refused(name, cut):
    with pytest.raises(InvalidField, match="cut short"):
        read(RECORDINGS[name][1]()[:-cut])


def test_so_is_a_flac_that_ends_between_two_frames():
    whole = saved("FLAC")
    with pytest.raises(InvalidField, match="cut short"):
        read(whole[: whole.rindex(b"\xff\xf8")])


def test_so_is_an_mp3_with_fewer_frames_than_it_announces():
    whole = recorded("mp3", "libmp3lame")
    with av.open(io.BytesIO(whole)) as file:
        starts = [packet.pos for packet in file.demux() if packet.size]
    with pytest.raises(InvalidField, match="cut short"):
        read(whole[: starts[-2]])


@pytest.mark.parametrize("gains", [(1, -1), (-1, 1), (1, -0.8), (1, 0), (0, 1), (1, 1, -1, -1, 0, 0)])
def test_no_channel_cancels_another(gains):
    voice = np.concatenate([np.zeros(24000), tone(16000, 2)])
    channels = voice[:, None] * gains + np.random.default_rng(0).normal(0.01, 0.001, (len(voice), len(gains)))
    channels[20000, 0] = 30000
    soundfile.write(file := io.BytesIO(), channels, 16000, format="WAV", subtype="FLOAT")
    heard = np.corrcoef(read(file.getvalue())[24000:], voice[24000:])[0, 1]
    assert abs(heard) > 0.99


def test_two_speakers_on_two_channels_are_both_kept():
    channels = np.random.default_rng(0).normal(0, 0.1, (48000, 2))
    soundfile.write(file := io.BytesIO(), channels, 16000, format="WAV", subtype="FLOAT")
    assert np.allclose(read(file.getvalue()), channels.mean(axis=1), atol=1e-6)


@pytest.fixture(scope="module")
def too_long():
    return saved("FLAC", 1000, samples=np.zeros(1000 * 1801))


def test_a_length_past_the_limit_is_refused_from_the_header(too_long):
    memory = ByteReservation(ByteBudget(2**40))
    with pytest.raises(TooLarge, match="Actual: 1801 s"):
        read(too_long, memory)
    assert memory.size == 0


def test_a_length_that_no_header_tells_is_refused_at_the_limit(too_long):
    with pytest.raises(TooLarge, match="Actual: more"):
        read(patched(too_long, 22, bytes(4)))


def test_decoding_stops_where_the_budget_ends(too_long):
    budget = ByteBudget(2**23)
    ByteReservation(budget).take(1)
    with pytest.raises(TooManyBytes):
        read(patched(too_long, 22, bytes(4)), ByteReservation(budget))
    assert budget.held <= budget.limit
