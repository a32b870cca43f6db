"""Reads the signatures in saved_model.pb."""

import math

import numpy as np
from google.protobuf.message import DecodeError

from corkage.engines.signatures import messages
from corkage.engines.signatures.signature import DEFAULT_SIGNATURE, Signature
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES

# The keys are the numbers of TensorFlow's DataType enum.
_DATATYPES = {1: "FP32", 2: "FP64", 3: "INT32", 4: "UINT8", 5: "INT16", 6: "INT8", 7: "BYTES", 9: "INT64", 10: "BOOL"}


def saved_model_signature(content: bytes, *, is_adapted: bool) -> Signature:
    """Reads the signature to serve, and keeps inputs that have defaults as optional inputs.

    `is_adapted` means that there are settings for the inputs. They were not meant for optional inputs, so those are
    then left out, unless all inputs are optional.
    """
    try:
        model = messages.SavedModel.FromString(content)
    except DecodeError:
        # OpenVINO reports the error when it reads the file.
        return Signature()
    graph = next((each for each in model.meta_graphs if DEFAULT_SIGNATURE in each.signatures), None)
    if graph is None:
        # Without a default signature, OpenVINO serves all signatures as one.
        names = sorted({name for each in model.meta_graphs for name in each.signatures if not name.startswith("__")})
        return Signature(names[0]) if len(names) == 1 else Signature(DEFAULT_SIGNATURE if names else None, tuple(names))

    others = tuple(sorted(name for name in graph.signatures if name != DEFAULT_SIGNATURE and not name.startswith("__")))
    signature, nodes = graph.signatures[DEFAULT_SIGNATURE], {node.name: node for node in graph.graph.nodes}
    optional = {
        name: node
        for name, tensor in signature.inputs.items()
        if (node := nodes.get(tensor.name.partition(":")[0])) and node.operator == "PlaceholderWithDefault"
    }
    if not optional or (is_adapted and len(optional) < len(signature.inputs)):
        return Signature(DEFAULT_SIGNATURE, others)
    # OpenVINO would replace each optional input by its default, so turn it into a plain placeholder.
    defaults = {}
    for name, node in optional.items():
        source = nodes.get("".join(node.inputs[:1]).partition(":")[0])
        if source and source.operator == "Const" and source.attributes["value"].constant.dtype in _DATATYPES:
            defaults[name] = _tensor(name, source.attributes["value"].constant)
        node.operator = "Placeholder"
        del node.inputs[:]
    return Signature(DEFAULT_SIGNATURE, others, defaults=defaults, rewritten=model.SerializeToString())


def _tensor(name: str, constant: messages.Constant) -> Tensor:
    datatype, shape = _DATATYPES[constant.dtype], tuple(each.size for each in constant.shape.dimensions)
    if constant.content and datatype != "BYTES":
        return Tensor.wrap(name, datatype, np.frombuffer(constant.content, NUMPY_TYPES[datatype]).reshape(shape))
    # TensorFlow may list fewer values than the shape needs. The last value then fills the rest.
    size = math.prod(shape)
    if datatype == "BYTES":
        strings = list(constant.strings) or [b""]
        return Tensor.from_elements(name, (strings + strings[-1:] * size)[:size], shape)
    listed = [*constant.floats, *constant.doubles, *constant.integers, *constant.long_integers, *constant.booleans]
    values = np.full(size, listed[-1] if listed else 0, NUMPY_TYPES[datatype])
    values[: len(listed)] = listed
    return Tensor.wrap(name, datatype, values.reshape(shape))
