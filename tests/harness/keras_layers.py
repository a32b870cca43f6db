"""Keras's layers and TensorFlow's operations, with their unusual attributes too. Each takes a batch of images.

Only `keras_models.py` imports this, in a process that has TensorFlow.
"""

from functools import partial
from itertools import product

import keras
import numpy as np
import tensorflow as tf
from keras import layers

STEPS = {}
BIAS = {"bias_initializer": "random_normal"}


def layer(kind, *arguments, before=lambda x: x, **attributes):
    """Each entry is a function that makes the step, so that every model gets weights of its own."""

    def make():
        made = kind(*arguments, **attributes)
        return lambda x: made(before(x))

    shown = [*map(str, arguments), *(f"{key}={value}" for key, value in attributes.items() if key not in BIAS)]
    STEPS[f"{getattr(kind, '__name__', kind)}({', '.join(shown)})"] = make


def operation(name, function):
    STEPS[name] = lambda: function


def sequence(x):
    return x[:, 0]


def volume(x):
    return tf.stack([x, -x], -1)


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f")


def integers(x):
    """Comparisons with constants, so that no rounding before this step can change them by much."""
    return 7 * tf.cast(x > 0.1, tf.int32) - 5 * tf.cast(x < 0.6, tf.int32)


def halves(x):
    return tf.cast(integers(x), tf.float32) / 2


def first(x):
    return x[..., :1]


for name in """celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax
    mish relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign sparse_plus squareplus tanh tanh_shrink
    """.split():  # noqa: SIM905
    layer(layers.Activation, name)
for padding, activation in product(("valid", "same"), (None, "relu", "relu6", "tanh")):
    layer(layers.Conv2DTranspose, 3, 3, strides=2, padding=padding, activation=activation, **BIAS)
for padding in ("valid", "same"):
    for attributes in ({}, {"strides": 2}, {"strides": (1, 3)}, {"dilation_rate": (2, 1)}):
        layer(layers.Conv2D, 4, (2, 3), padding=padding, activation="relu", **attributes, **BIAS)
    for attributes in ({}, {"strides": 2}, {"dilation_rate": 2}, {"depth_multiplier": 2}):
        layer(layers.DepthwiseConv2D, 2, padding=padding, activation="relu6", **attributes, **BIAS)
    for attributes in ({"strides": (3, 1)}, {"dilation_rate": 2}, {"strides": 2, "output_padding": 1}):
        layer(layers.Conv2DTranspose, 2, 2, padding=padding, **attributes, **BIAS)
    for kind, (size, strides) in product((layers.MaxPooling2D, layers.AveragePooling2D), ((2, 2), (3, 2), (2, 3))):
        layer(kind, size, strides, padding)
    layer(layers.SeparableConv2D, 4, 3, padding=padding, depth_multiplier=2, **BIAS)
    layer(layers.Conv1D, 3, 2, strides=2, padding=padding, before=sequence, **BIAS)
    layer(layers.Conv1DTranspose, 3, 3, strides=2, padding=padding, activation="relu", before=sequence, **BIAS)
    layer(layers.Conv3D, 2, 2, strides=2, padding=padding, activation="relu", before=volume, **BIAS)
    layer(layers.Conv3DTranspose, 2, 2, strides=2, padding=padding, activation="relu", before=volume, **BIAS)
    for kind in (layers.MaxPooling1D, layers.AveragePooling1D):
        layer(kind, 3, 2, padding, before=sequence)
    for kind in (layers.MaxPooling3D, layers.AveragePooling3D):
        layer(kind, 2, 2, padding, before=volume)
layer(layers.Conv2D, 4, 3, groups=2, **BIAS)
layer(layers.Conv1D, 3, 3, padding="causal", dilation_rate=2, before=sequence, **BIAS)
for kind, attributes in product(
    (layers.LSTM, layers.GRU, layers.SimpleRNN),
    ({}, {"go_backwards": True, "return_sequences": True}, {"unroll": True, "activation": "relu"}),
):
    layer(kind, 3, before=sequence, **attributes, **BIAS)
layer(layers.GRU, 3, reset_after=False, before=sequence, **BIAS)
for axis in (1, -1):
    layer(layers.BatchNormalization, axis, moving_mean_initializer="random_normal", beta_initializer="random_normal")
    layer(layers.GroupNormalization, 1, axis)
    layer(layers.UnitNormalization, axis)
for axis in (1, 2, -1, (1, 2)):
    layer(layers.LayerNormalization, axis)
    layer(layers.Softmax, axis)
for interpolation in ("nearest", "bilinear", "bicubic"):
    layer(layers.UpSampling2D, (2, 3), interpolation=interpolation)
    layer(layers.Resizing, 5, 11, interpolation)
layer(layers.Resizing, 4, 4, crop_to_aspect_ratio=True)
layer(layers.RMSNormalization)
layer(layers.Normalization, mean=0.5, variance=2.0, axis=None)
layer(layers.Rescaling, 0.5, -1)
layer(layers.CenterCrop, 3, 4)
layer(layers.Cropping2D, ((1, 0), (0, 2)))
layer(layers.ZeroPadding2D, ((1, 0), (0, 2)))
layer(layers.Dense, 5, activation="relu", **BIAS)
layer(layers.Dense, 5, activation="log_softmax", **BIAS)
layer(layers.EinsumDense, "abcd,de->abec", (None, 3, None))
layer(layers.Embedding, 13, 3, before=lambda x: integers(x[..., 0]) + 5)
layer(layers.Flatten)
layer(layers.Flatten, "channels_first")
layer(layers.Permute, (3, 1, 2))
layer(layers.GlobalAveragePooling2D, keepdims=True)
layer(layers.GlobalMaxPooling2D)
layer(layers.Dropout, 0.5)
layer(layers.ELU, 0.3)
layer(layers.LeakyReLU, 1.5)
layer(layers.PReLU, "random_normal")
layer(layers.PReLU, "random_normal", shared_axes=[1, 2])
layer(layers.ReLU, 0.8, 0.2, 0.1)
layer(layers.Discretization, [-0.5, 0.1, 0.6])
STEPS["Bidirectional"] = lambda: lambda x, made=layers.Bidirectional(layers.LSTM(2)): made(sequence(x))  # noqa: B008
STEPS["MultiHeadAttention"] = lambda: (
    lambda x, made=layers.MultiHeadAttention(2, 3): made(sequence(x), sequence(x), use_causal_mask=True)  # noqa: B008
)

for name in """abs asinh atan ceil cos cosh erf erfc exp expm1 floor negative rint round sign sin sinh softplus square
    """.split():  # noqa: SIM905
    operation(name, lambda x, name=name: getattr(tf.math, name)(halves(x)) + x)
for name in ("acos", "asin", "atanh", "log", "log1p", "reciprocal", "rsqrt", "sqrt", "tan"):
    operation(name, lambda x, name=name: getattr(tf.math, name)(0.1 + 0.8 * tf.sigmoid(x)))
for name in ("floordiv", "floormod", "truncatediv", "truncatemod", "maximum", "squared_difference"):
    function = getattr(tf, name, None) or getattr(tf.math, name)
    operation(f"{name} of integers", lambda x, f=function: f(integers(x), 2 * integers(-x) + 1))
    operation(f"{name} by an integer", lambda x, f=function: f(integers(x), -2))
    operation(f"{name} of floats", lambda x, f=function: f(halves(x), 2 * halves(-x) + 0.5))
for name in ("atan2", "divide_no_nan", "multiply_no_nan", "xdivy", "xlogy", "xlog1py"):
    operation(name, lambda x, name=name: getattr(tf.math, name)(halves(x) - 1, tf.abs(halves(-x) - 1)))
operation("atan2 of all signs", lambda x: tf.math.atan2(halves(x) - 1, halves(-x) - 1))
operation("pow", lambda x: tf.pow(halves(x), 3.0) + tf.pow(2.0, x))
operation("pow of integers", lambda x: tf.pow(integers(x), 3))
for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"):
    operation(name, lambda x, name=name: getattr(tf.bitwise, name)(integers(x), tf.abs(integers(-x))))
for dtype in (tf.int32, tf.int64, tf.int8, tf.bool, tf.float16):
    operation(f"cast to {dtype.name}", lambda x, dtype=dtype: tf.cast(tf.cast(halves(x) * 1.1, dtype), tf.float32))
for name, axis in product(("sum", "mean", "max", "min", "prod", "logsumexp", "variance", "euclidean_norm"), (1, -1)):
    operation(f"reduce_{name} {axis}", partial(getattr(tf.math, f"reduce_{name}"), axis=axis))
operation("reduce_mean of integers", lambda x: tf.reduce_mean(integers(x), 2))
operation("reduce_sum over no axis", lambda x: tf.reduce_sum(x, []))
operation("reduce_any", lambda x: tf.reduce_any(x > 0.9, [1, 3], keepdims=True))
for axis in (1, 2, 3, -1):
    operation(f"log_softmax {axis}", partial(tf.nn.log_softmax, axis=axis))
    operation(f"l2_normalize {axis}", partial(tf.math.l2_normalize, axis=axis))
    operation(f"argmax with ties {axis}", lambda x, axis=axis: tf.argmax(halves(x), axis))
    operation(f"argmin with ties {axis}", lambda x, axis=axis: tf.argmin(halves(x), axis, tf.int32))
    operation(f"reverse {axis}", lambda x, axis=axis: tf.reverse(x, [axis]))
    operation(f"roll {axis}", lambda x, axis=axis: tf.roll(x, -3, axis))
    operation(f"gather {axis}", lambda x, axis=axis: tf.gather(x, [1, 0, 1], axis=axis))
    operation(f"unstack {axis}", lambda x, axis=axis: tf.stack(tf.unstack(x, axis=axis)[::-1], 1))
    operation(f"split {axis}", lambda x, axis=axis: tf.concat(tf.split(x, [1, -1], axis)[::-1], axis))
    operation(f"one_hot {axis}", lambda x, axis=axis: tf.one_hot(integers(x[..., 0]), 6, 2.0, -1.0, axis))
    operation(f"sort {axis}", partial(tf.sort, axis=axis))
    operation(f"repeat {axis}", partial(tf.repeat, repeats=2, axis=axis))
for exclusive, reverse, name in product((False, True), (False, True), ("cumsum", "cumprod")):
    operation(
        f"{name} {exclusive=} {reverse=}", partial(getattr(tf.math, name), axis=2, exclusive=exclusive, reverse=reverse)
    )
for mode in ("CONSTANT", "REFLECT", "SYMMETRIC"):
    operation(f"pad {mode}", partial(tf.pad, paddings=[[0, 0], [1, 2], [0, 1], [1, 0]], mode=mode, constant_values=2))
operation("pad and pool", lambda x: tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 2, 1, "VALID"))
operation("pad and average", lambda x: tf.nn.avg_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "SAME"))
for name, (corners, centres), size in product(
    ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"),
    ((False, False), (True, False), (False, True)),
    ((3, 5), (13, 17), (1, 16)),
):
    resize = partial(getattr(tf.raw_ops, name), size=size, align_corners=corners, half_pixel_centers=centres)
    operation(f"{name} {corners=} {centres=} {size}", lambda x, resize=resize: resize(images=x))
for method in ("area", "lanczos3"):
    operation(f"resize {method}", partial(tf.image.resize, size=(3, 5), method=method))
operation("resize with antialias", partial(tf.image.resize, size=(3, 5), antialias=True))
for method, value in product(("bilinear", "nearest"), (0.0, 2.0)):
    crop = partial(tf.image.crop_and_resize, box_indices=[0, 0], crop_size=(3, 4), extrapolation_value=value)
    boxes = [[0.1, 0.2, 0.8, 0.7], [0.9, -0.3, 0.2, 1.2]]
    operation(f"crop_and_resize {method} {value}", partial(crop, boxes=boxes, method=method))
    operation(f"crop_and_resize within {method} {value}", partial(crop, boxes=[boxes[0]] * 2, method=method))
for padding in ("VALID", "SAME"):
    patches = partial(tf.image.extract_patches, sizes=[1, 2, 3, 1], strides=[1, 2, 1, 1], rates=[1, 1, 2, 1])
    operation(f"extract_patches {padding}", partial(patches, padding=padding))
    operation(f"max_pool_with_argmax {padding}", lambda x, p=padding: tf.nn.max_pool_with_argmax(x, 2, 2, p)[1])
    operation(f"atrous_conv2d {padding}", lambda x, p=padding: tf.nn.atrous_conv2d(first(x), weights(2, 2, 1, 3), 2, p))
operation("dilated pool", lambda x: tf.nn.pool(x, [2, 2], "AVG", dilations=[2, 2]))
MARGINS = [[0, 0], [1, 0], [0, 1], [0, 0]]
operation("conv2d with margins", lambda x: tf.nn.conv2d(first(x), weights(2, 2, 1, 3), 1, MARGINS))
operation("depthwise with margins", lambda x: tf.nn.depthwise_conv2d(first(x), weights(2, 2, 1, 3), [1] * 4, MARGINS))
operation("max_pool with margins", lambda x: tf.nn.max_pool2d(x, 2, 1, MARGINS))
operation("max_pool over channels", lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"))
for radius, beta in ((1, 0.5), (2, 0.75), (5, 1.0)):
    operation(f"lrn {radius}", partial(tf.nn.local_response_normalization, depth_radius=radius, alpha=0.3, beta=beta))
for training, factor in product((False, True), (1.0, 0.5)):
    normalise = partial(tf.compat.v1.nn.fused_batch_norm, is_training=training, exponential_avg_factor=factor)
    operation(
        f"fused_batch_norm {training=} {factor}", lambda x, f=normalise: f(first(x), [2.0], [1.0], [0.5], [3.0])[0]
    )
for bits, narrow, (low, high) in product((4, 8), (False, True), ((-1.0, 1.3), (0.2, 3.0))):
    quantise = partial(tf.quantization.fake_quant_with_min_max_vars, min=low, max=high, num_bits=bits)
    operation(f"fake_quant {bits} {narrow=} {low}", lambda x, f=quantise, n=narrow: f(halves(x) / 3, narrow_range=n))
    quantise = partial(tf.quantization.fake_quant_with_min_max_args, min=low, max=high, num_bits=bits)
    operation(
        f"fake_quant_args {bits} {narrow=} {low}", lambda x, f=quantise, n=narrow: f(halves(x) / 3, narrow_range=n)
    )
for name, function in {
    "adjust_contrast": partial(tf.image.adjust_contrast, contrast_factor=1.5),
    "adjust_hue": partial(tf.image.adjust_hue, delta=-0.3),
    "adjust_saturation": partial(tf.image.adjust_saturation, saturation_factor=1.7),
    "rgb_to_hsv": tf.image.rgb_to_hsv,
    "hsv_to_rgb": tf.image.hsv_to_rgb,
    "rgb_to_grayscale": tf.image.rgb_to_grayscale,
    "per_image_standardization": tf.image.per_image_standardization,
    "rot90": tf.image.rot90,
    "sobel_edges": tf.image.sobel_edges,
}.items():
    operation(name, lambda x, f=function: f(tf.sigmoid(tf.concat([x, -x, x], -1)[..., :3])))
for name, function in {
    "strided slice": lambda x: x[:, ::-2, 1:-1, ...],
    "strided slice with a new axis": lambda x: x[:, -1, None, 5:0:-2],
    "strided slice past the end": lambda x: x[..., -100:100:3, :],
    "slice": lambda x: tf.slice(x, [0, 1, 0, 1], [-1, 2, -1, -1]),
    "tile": lambda x: tf.tile(x, [1, 2, 1, 3]),
    "tile and pick a row": lambda x: tf.tile(x, [1, 2, 1, 3])[1],
    "sort and dilate": lambda x: tf.nn.atrous_conv2d(first(tf.cos(tf.sort(x, 1))), weights(2, 2, 1, 3), 2, "VALID"),
    "depth_to_space": lambda x: tf.nn.depth_to_space(tf.concat([x, -x, 2 * x, x + 1], -1), 2),
    "space_to_depth": lambda x: tf.nn.space_to_depth(x[:, :4, :4], 2),
    "space_to_batch": lambda x: tf.batch_to_space(
        tf.space_to_batch(x[:, :3, :3], [2, 2], [[1, 0], [0, 1]]), [2, 2], [[0, 1], [1, 0]]
    ),
    "top_k": lambda x: tf.math.top_k(x, 2).values,
    "top_k with ties": lambda x: tf.math.top_k(tf.reshape(halves(x), [tf.shape(x)[0], -1]), 20).indices,
    "argsort with ties": lambda x: tf.argsort(halves(x), 2, stable=True),
    "in_top_k": lambda x: tf.math.in_top_k(tf.zeros_like(x[:, 0, 0, 0], tf.int32), halves(x[:, 0, 0]), 1),
    "gather by rows": lambda x: tf.gather(x, tf.argmax(halves(x), -1), batch_dims=3),
    "gather_nd": lambda x: tf.gather_nd(x, tf.cast(x[:, 0, :2, :2] > 0.1, tf.int32), batch_dims=1),
    "scatter_nd": lambda x: tf.scatter_nd([[1], [0], [1]], x[0, :3], [2, *x.shape[2:]]),
    "tensor_scatter_nd_add": lambda x: tf.tensor_scatter_nd_add(x, [[0, 1], [0, 1]], x[0, :2]),
    "tensor_scatter_nd_update": lambda x: tf.tensor_scatter_nd_update(x, [[0, 1], [0, 0]], x[0, :2]),
    "segment_sum": lambda x: tf.math.segment_sum(x[0, :3], [0, 0, 2]),
    "unsorted_segment_sum": lambda x: tf.math.unsorted_segment_sum(x[0, :3], [2, 0, 2], 4),
    "unsorted_segment_sum that drops": lambda x: tf.math.unsorted_segment_sum(x[0, :3], [2, -1, 0], 4),
    "unsorted_segment_max": lambda x: tf.math.unsorted_segment_max(x[0, :3], [1, 0, 1], 2),
    "bincount": lambda x: tf.math.bincount(tf.reshape(integers(x) + 5, [-1]), minlength=9, maxlength=9)[None],
    "unique": lambda x: tf.unique(tf.reshape(integers(x), [-1])).idx[None],
    "boolean_mask": lambda x: tf.boolean_mask(x, x > 0.1)[None],
    "where": lambda x: tf.where(first(x) > 0.1, x, -2 * x),
    "where by rows": lambda x: tf.compat.v1.where(x[:, 0, 0, 0] > 0.1, x, -2 * x),
    "clip_by_value": lambda x: tf.clip_by_value(x, -0.2, 0.4),
    "clip_by_norm": lambda x: tf.clip_by_norm(x, 0.7, [1, 3]),
    "band_part": lambda x: tf.linalg.band_part(x, 1, 0),
    "band_part without a limit": lambda x: tf.linalg.band_part(x, -1, 1),
    "diag": lambda x: tf.linalg.diag(x[:, 0], k=1, padding_value=2.0),
    "diag_part": lambda x: tf.linalg.diag_part(x, k=-1),
    "matmul": lambda x: tf.matmul(x, x[:, :1], transpose_a=True),
    "matmul adjoint": lambda x: tf.matmul(x, x, adjoint_b=True),
    "inverse": lambda x: tf.linalg.inv(tf.tanh(x[..., :2, :2]) + 3 * tf.eye(2), adjoint=True),
    "einsum": lambda x: tf.einsum("nhwc,nhvc->nwv", x, x),
    "einsum diagonal": lambda x: tf.einsum("...ii->...i", x[..., :2, :2]),
    "reverse_sequence": lambda x: tf.reverse_sequence(x, 2 * tf.cast(x[:, 0, 0, 0] > 0.1, tf.int32), 2, 0),
    "sequence_mask": lambda x: tf.sequence_mask(integers(x[..., 0]), 4),
    "range": lambda x: x[..., :1] + tf.range(1.0, -1.0, -0.3),
    "linspace": lambda x: tf.linspace(x[..., 0], x[..., 1], 4, axis=-1),
    "searchsorted": lambda x: tf.searchsorted([[-1.0, 1.0, 2.0]], tf.reshape(halves(x), [1, -1]), "right"),
    "bucketize": lambda x: tf.raw_ops.Bucketize(input=halves(x), boundaries=[-2.5, 0.0, 1.0]),
    "rfft": lambda x: tf.abs(tf.signal.rfft(x, [8])),
    "irfft": lambda x: tf.signal.irfft(tf.signal.rfft(x, [4]), [4]),
    "fft2d": lambda x: tf.math.imag(tf.signal.fft2d(tf.complex(x, -2 * x))),
    "stft": lambda x: tf.abs(tf.signal.stft(tf.reshape(x[:, :4, :4, :2], [-1, 32]), 8, 4)),
    "l2_loss": lambda x: tf.nn.l2_loss(x)[None],
    "cross_entropy": lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(-x), x),
    "gelu approximate": partial(keras.activations.gelu, approximate=True),
    "cond": lambda x: tf.cond(x[0, 0, 0, 0] > 0.1, lambda: tf.nn.log_softmax(x), lambda: -x),
    "while_loop": lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.tanh(y) + x), (0, x))[1],
    "map_fn": lambda x: tf.map_fn(tf.nn.softmax, x),
    "non_max_suppression": lambda x: tf.image.non_max_suppression(
        tf.reshape(tf.sigmoid(x[0, :4, :4, :2]), [8, 4]), tf.reshape(x[0, :2, :4, 0], [8]), 5, 0.2
    )[None],
}.items():
    operation(name, function)
