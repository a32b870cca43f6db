"""Where an image ends up in a port's pixels: stretched, cropped as in torchvision, or letterboxed as for YOLO."""

from fractions import Fraction
from typing import Literal, NamedTuple

# A size is a height and a width.
Size = tuple[int, int]


class ImagePlacement(NamedTuple):
    """The size that a whole image is scaled to, and where its corner then lies. A crop's lies outside the result."""

    height: int
    width: int
    top: int = 0
    left: int = 0


class Resize(NamedTuple):
    """The `resize` setting."""

    mode: Literal["stretch", "crop", "letterbox"] = "stretch"
    # Before a crop, the shorter side is scaled to this. It is never scaled so small that the crop would not be full.
    shorter_side: int = 0

    def place(self, source: Size, target: Size) -> ImagePlacement:
        """Each mode rounds as the pipeline that it follows does, since one pixel's shift changes a model's answer."""
        if self.mode == "crop":
            zoom = max(Fraction(self.shorter_side, min(source)), *map(Fraction, target, source))
            height, width = (int(side * zoom) for side in source)
            return ImagePlacement(height, width, -round((height - target[0]) / 2), -round((width - target[1]) / 2))
        if self.mode == "letterbox":
            ratio = min(target[0] / source[0], target[1] / source[1])
            height, width = (max(1, round(side * ratio)) for side in source)
            return ImagePlacement(height, width, (target[0] - height) // 2, (target[1] - width) // 2)
        return ImagePlacement(*target)
