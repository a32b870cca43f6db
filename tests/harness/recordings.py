"""Sounds at 16 kHz, with and without speech. The recordings of speech were made with espeak-ng."""

import io

import numpy as np
import soundfile
import soxr

from harness.server import ROOT

RATE = 16000
SENTENCE = "Please bring a bottle of red wine to the table."
RECORDING = (ROOT / "tests/data/spoken_sentence.ogg").read_bytes()


def samples_of(content):
    return soxr.resample(*soundfile.read(io.BytesIO(content)), RATE)


def wav(samples, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, **{"format": "WAV"} | options)
    return file.getvalue()


SPOKEN = samples_of(RECORDING)
_TIME, _NOISE = np.arange(5 * RATE) / RATE, np.random.default_rng(0).normal(size=5 * RATE)
STEADY = {
    "digital silence": 0 * _NOISE,
    "faint noise": 0.001 * _NOISE,
    "loud noise": 0.2 * _NOISE,
    "an offset": 0 * _NOISE + 0.3,
    "hum": sum(0.1 / each * np.sin(2 * np.pi * 50 * each * _TIME) for each in (1, 2, 3, 5, 7)),
    "clicks": np.where(np.arange(5 * RATE) % 11111, 0.001 * _NOISE, 0.9),
}
