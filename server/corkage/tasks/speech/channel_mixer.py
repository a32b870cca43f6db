"""Makes one channel of several. Their plain mean would be silence where one microphone is wired the other way round."""

import numpy as np

from corkage_client.wire.datatypes import Array

# This many samples of a piece tell how its channels move together.
_PROBES = 2000
# The loudest of those are held to the level of the next, so that no click decides.
_OUTLIERS = 10
# Below this, two channels have different sounds, and neither way of adding them loses any.
_LEAST_CORRELATION = 0.5


class ChannelMixer:
    def __init__(self, channels: int) -> None:
        self._weights = np.full(channels, 1 / channels, np.float32)

    def mix(self, piece: Array) -> Array:
        """The piece has a column for each channel, and follows the one that was mixed last."""
        if len(self._weights) == 1:
            return piece[:, 0]
        if len(piece) > _OUTLIERS:
            self._follow_loudest(piece[:: max(1, len(piece) // _PROBES)].T.astype(np.float64, order="C"))
        mixed: Array = np.einsum("sc,c->s", piece, self._weights)
        return mixed

    def _follow_loudest(self, channels: Array) -> None:
        channels -= np.median(channels, axis=1, keepdims=True)
        limits = np.partition(np.abs(channels), -_OUTLIERS)[:, -_OUTLIERS, None]
        channels = channels.clip(-limits, limits)
        loudest = (powers := np.square(channels).sum(axis=1)).argmax()
        products = (channels * channels[loudest]).sum(axis=1)
        is_related = np.abs(products) > _LEAST_CORRELATION * np.sqrt(powers * powers[loudest])
        self._weights[is_related] = np.sign(products[is_related]) * self._weights[loudest]
