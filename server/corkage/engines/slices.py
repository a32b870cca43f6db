"""Reads the masks of a strided slice, which TensorFlow, TFLite and OpenVINO define alike."""

from collections.abc import Collection, Iterator


def dropped_axes(
    count: int, dropping: Collection[int], adding: Collection[int], ellipses: Collection[int]
) -> Iterator[tuple[int, int]]:
    """The place of each single index among the slice's `count` entries, and the axis that it picks from.

    After an ellipsis, which stands for any number of axes, they are counted from the end.
    """
    reading = [place for place in range(count) if place not in adding]
    for axis, place in enumerate(reading):
        if place in dropping:
            yield place, axis - len(reading) * any(each < place for each in ellipses)
