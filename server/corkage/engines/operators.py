"""Tells from a graph's operators whether a small request can take long, answers repeat, or rows mix."""

from collections.abc import Iterable, Sequence

# These do the same work for inputs of the same shapes, whatever the values. ONNX's names come first, then OpenVINO's.
_COST_FOLLOWS_SHAPE = frozenset(
    """
    Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast CastLike Ceil Clip Concat Constant Conv Cos Div
    Dropout Einsum Elu Equal Erf Exp Flatten Floor GRU Gather GatherElements Gelu Gemm GlobalAveragePool GlobalMaxPool
    Greater GreaterOrEqual HardSigmoid HardSwish Identity InstanceNormalization IsNaN LSTM LayerNormalization LeakyRelu
    Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Mean Min Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu
    Shape Sigmoid Sign Sin Size Softmax Softplus Sqrt Sub Sum Tanh Transpose Where DequantizeLinear QuantizeLinear
    DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul ArrayFeatureExtractor Binarizer Imputer LabelEncoder
    LinearClassifier LinearRegressor Normalizer OneHotEncoder SVMClassifier SVMRegressor Scaler TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor

    AvgPool BatchNormInference Clamp Convert ConvertLike Convolution Divide FakeQuantize GroupConvolution HSigmoid
    HSwish MVN Maximum Minimum Multiply Negative Parameter Power Result Select ShapeOf Subtract Swish
    """.split()  # noqa: SIM905
)
# The further inputs of these decide the shape of the result, so they are safe only if no request's values reach those.
_SHAPED_BY_ARGUMENTS = frozenset(
    """
    Broadcast Expand Pad ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Reshape Slice Split Squeeze StridedSlice Tile
    TopK Unsqueeze VariadicSplit
    """.split()  # noqa: SIM905
)
_RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
)
# Each of these quantises a tensor by its largest value, so a row with large values coarsens all the others.
_SHARE_A_SCALE = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})


def scale_sharer(operators: Iterable[str]) -> str | None:
    return min(_SHARE_A_SCALE.intersection(operators), default=None)


def is_random(operators: Iterable[str]) -> bool:
    return not _RANDOM.isdisjoint(operators)


def fixed_graph_cost_follows_shape(operators: Iterable[str]) -> bool:
    """For a graph in which every tensor's shape is fixed."""
    return (_COST_FOLLOWS_SHAPE | _SHAPED_BY_ARGUMENTS).issuperset(operators)


def cost_follows_shape(inputs: Iterable[str], nodes: Iterable[tuple[str, Sequence[str], Sequence[str]]]) -> bool:
    """For an ONNX graph, whose nodes come in running order, each as its operator, its inputs and its outputs."""
    from_values = set(inputs)
    for operator, reads, writes in nodes:
        has_safe_arguments = operator in _SHAPED_BY_ARGUMENTS and from_values.isdisjoint(reads[1:])
        if operator not in _COST_FOLLOWS_SHAPE and not has_safe_arguments:
            return False
        if operator not in ("Shape", "Size") and not from_values.isdisjoint(reads):
            from_values.update(writes)
    return True
