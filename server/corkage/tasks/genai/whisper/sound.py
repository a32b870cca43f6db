"""Finds the parts of a recording that may hold speech, since Whisper makes words up for the rest.

Loudness cannot tell them apart, as a quiet voice may be fainter than a hum. But a voice rises and falls within
moments, and hiss, hum and a constant offset do not.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from corkage.tasks.genai.whisper.messages import SAMPLE_RATE
from corkage.tasks.genai.whisper.spectrum import FRAME, FREQUENCIES, HOP, power_spectra
from corkage_client.wire.datatypes import Array

_BAND_STARTS = np.searchsorted(FREQUENCIES, [160, 480, 800, 1200, 1600, 2100, 2700, 3400, 4400, 6000])
_FRAMES_A_STEP = 3
# A step is 30 ms, and the next four numbers count steps.
_STEP = _FRAMES_A_STEP * HOP
_STEPS_AT_ONCE = 1000
_AVERAGED_STEPS = 3
# A rise that is shorter than the first is a click, and one that is longer than the second is a new background.
_SHORTEST_RISE, _LONGEST_RISE = 5, 67
# This is a ratio of powers, and steady noise stays below it.
_LEAST_RISE = 4.5
# This is about the power that rounding to 16 bits leaves in a band.
_LEAST_POWER = 1e-7
# Codecs leave a fluttering noise that is this much weaker than the sound itself.
_CODING_NOISE = 1e-5
# The faint start and end of a word lie outside of its rise.
_MARGIN = SAMPLE_RATE // 2
# After a longer silence, Whisper is apt to mistime what follows, or to leave it out.
_LONGEST_PAUSE = 3 * SAMPLE_RATE
# When this little of a rise is left, it is the end of a word that has been written already.
_SHORTEST_REST = SAMPLE_RATE // 4
# Whisper's times are rough, so less sound than this after its last one may have been written all the same.
_LEAST_UNWRITTEN = SAMPLE_RATE
_USUAL_PEAK, _HIGHEST_PEAK = 0.25, 2


class Span(NamedTuple):
    """Positions among the samples."""

    start: int
    end: int


class Sound:
    def __init__(self, samples: Array) -> None:
        self._samples, self._rises = samples, _rises(samples)

    def window_from(self, position: int, most: int) -> Span | None:
        """The next sound, up to a long silence, and of at most this many samples."""
        rises = (each for each in self._rises if each.start >= position or each.end > position + _SHORTEST_REST)
        if not (first := next(rises, None)):
            return None
        start, end = max(position, first.start - _MARGIN), first.end
        for rise in rises:
            if rise.start > min(end + _LONGEST_PAUSE, start + most):
                break
            end = rise.end
        return Span(start, min(end + _MARGIN, start + most, len(self._samples)))

    def rest_of(self, window: Span, written: int) -> int:
        """Where the sound after this position of a window begins, or the window's end if there is little of it."""
        rises = [each for each in self._rises if window.start < each.end and each.start < window.end]
        if sum(min(each.end, window.end) - each.start for each in rises if each.start >= written) < _LEAST_UNWRITTEN:
            return window.end
        return max([written, *(each.end for each in rises if each.start < written)])

    def without_silences(self, most: int) -> Iterator[Array]:
        """All of the sound, joined into pieces of this many samples."""
        position, joined = 0, self._samples[:0]
        while window := self.window_from(position, most - len(joined)):
            position, joined = max(window.end, position + 1), np.concatenate([joined, self.levelled(window)])
            if len(joined) > most - SAMPLE_RATE:
                yield joined
                joined = joined[:0]
        if len(joined):
            yield joined

    def levelled(self, window: Span) -> Array:
        """The samples at a usual loudness. Only a peak that lasts counts, so that no click makes the rest faint."""
        samples = self._samples[window.start : window.end]
        samples = samples - np.median(samples)
        peaks = np.maximum.reduceat(np.abs(samples), np.arange(0, len(samples), _STEP))
        peak = max(float(_without_peaks(peaks, 3).max()), 1e-6)
        highest = peak * _HIGHEST_PEAK / _USUAL_PEAK
        levelled: Array = samples.clip(-highest, highest) * np.float32(_USUAL_PEAK / peak)
        return levelled


def _rises(samples: Array) -> list[Span]:
    if not (steps := (len(samples) - FRAME + HOP) // _STEP) > 0:
        return []
    starts = range(0, steps * _STEP, _STEPS_AT_ONCE * _STEP)
    power = np.concatenate([_band_powers(samples[at : at + _STEPS_AT_ONCE * _STEP + FRAME - HOP]) for at in starts])
    power = _around(power, _AVERAGED_STEPS, np.mean)
    power += _LEAST_POWER + _CODING_NOISE * power.sum(axis=1, keepdims=True)
    # A hum that sets in with the recording makes a click there, which must not be mirrored into a rise.
    lasting = _without_peaks(np.pad(power, [(1, 1), (0, 0)]), _SHORTEST_RISE + _AVERAGED_STEPS - 1)[1:-1]
    is_risen = lasting > _LEAST_RISE * _without_peaks(power, _LONGEST_RISE)
    edges = np.flatnonzero(np.diff(is_risen.any(axis=1), prepend=False, append=False)) * _STEP
    return [Span(*each) for each in edges.reshape(-1, 2).tolist()]


def _band_powers(samples: Array) -> Array:
    """A row for each step. A wild sample's square needs the range of FP64."""
    bands = np.add.reduceat(power_spectra(samples.astype(np.float64)), _BAND_STARTS, axis=1)
    whole = bands[: len(bands) - len(bands) % _FRAMES_A_STEP]
    powers: Array = whole.reshape(-1, _FRAMES_A_STEP, len(_BAND_STARTS)).mean(axis=1)
    return powers


def _without_peaks(values: Array, width: int) -> Array:
    """Cuts off each peak that has fewer rows than this, and leaves slopes and steps as they are."""
    return _around(_around(values, width, np.min), width, np.max)


def _around(values: Array, width: int, reduce: Callable[..., Array]) -> Array:
    """Reduces each row with its neighbours. The width is odd."""
    padded = np.pad(values, [(width // 2, width // 2), *[(0, 0)] * (values.ndim - 1)], "reflect")
    return reduce(sliding_window_view(padded, width, axis=0), axis=-1)
