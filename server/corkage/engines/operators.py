"""Tells from a graph's operators whether a small request can take long, and whether answers repeat."""

from collections.abc import Iterable

# The values in a tensor, and not only its shape, can decide how long these run or how much they produce.
# ONNX's names and OpenVINO's.
_DRIVEN_BY_VALUES = frozenset(
    {
        *("If", "Loop", "Scan", "TensorIterator"),
        *("AffineGrid", "Broadcast", "CenterCropPad", "Col2Im", "ConstantOfShape", "Expand", "Eye", "MaxUnpool"),
        *("OneHot", "Pad", "RandomUniform", "Range", "Tile", "Multinomial", "SegmentMax"),
        *("Interpolate", "Resize", "Upsample", "AdaptiveAvgPool", "AdaptiveMaxPool", "SpaceToBatch"),
        *("ConvolutionBackpropData", "GroupConvolutionBackpropData", "RoiAlign", "ROIAlign", "MaxRoiPool"),
        *("DFT", "IDFT", "RDFT", "IRDFT", "STFT", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"),
        *("Compress", "NonMaxSuppression", "NonZero", "Unique"),
    }
)
_RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
)


def is_random(operators: Iterable[str]) -> bool:
    return not _RANDOM.isdisjoint(operators)


def cost_follows_shape(operators: Iterable[str]) -> bool:
    return _DRIVEN_BY_VALUES.isdisjoint(operators)
