"""Samples into spectra, and into the features that Whisper was trained on."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from corkage.tasks.genai.whisper.messages import SAMPLE_RATE
from corkage_client.wire.datatypes import Array

FRAME, HOP = 400, 160
FREQUENCIES = np.fft.rfftfreq(FRAME, 1 / SAMPLE_RATE)
_TAPER = np.hanning(FRAME + 1)[:-1].astype(np.float32)
# Whisper hears nothing that is more powers of ten below its window's loudest sound than this.
_DECADES = 8


def power_spectra(samples: Array) -> Array:
    """A row for each whole frame, and a column for each of the FREQUENCIES."""
    spectra = np.fft.rfft(sliding_window_view(samples, FRAME)[::HOP] * _TAPER)
    power: Array = spectra.real**2 + spectra.imag**2
    return power


def features(samples: Array, bands: int, frames: int) -> Array:
    """The log-mel spectrogram of one window, which is filled up with silence."""
    filled = np.pad(samples[: frames * HOP + 1], (0, max(0, frames * HOP - len(samples))))
    # The frames past the samples are zeros, and are not worth a transform.
    power = power_spectra(np.pad(filled, FRAME // 2, "reflect")[: len(samples) + 2 * FRAME])[:frames]
    mel = np.zeros((bands, frames), np.float32)
    # With `@`, NumPy would wake threads of its own, which then compete with OpenVINO's.
    mel[:, : len(power)] = np.einsum("bf,tf->bt", _mel_filters(bands), power)
    logarithms = np.log10(np.maximum(mel, 1e-10))
    scaled: Array = np.maximum(logarithms, logarithms.max() - _DECADES) / 4 + 1
    return scaled


@cache
def _mel_filters(bands: int) -> Array:
    """Triangles of equal area on Slaney's scale, which has 15 equal steps up to 1 kHz, then 27 for each 6.4-fold."""
    mels = np.linspace(0, 15 + 27 * np.log(FREQUENCIES[-1] / 1000) / np.log(6.4), bands + 2)
    corners = np.where(mels < 15, 1000 * mels / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    triangles = sliding_window_view(corners, 3)
    return np.array([np.interp(FREQUENCIES, each, [0, 2 / np.ptp(each), 0]) for each in triangles], np.float32)
