"""The parameters of a request and of its tensors that the server itself acts on."""

from corkage.errors import InvalidRequest, brief
from corkage.servables.interface import Parameters, WantedOutput

_NO_SEQUENCES = "stateful sequences are not supported; pass the state as an input and an output of the model"
_NO_SHARED_MEMORY = "shared memory is not supported; send the tensor as binary data"
_UNSUPPORTED_PARAMETERS = {
    "sequence_id": _NO_SEQUENCES,
    "sequence_start": _NO_SEQUENCES,
    "sequence_end": _NO_SEQUENCES,
    "shared_memory_region": _NO_SHARED_MEMORY,
}


def refuse_unsupported(parameters: Parameters) -> None:
    """For the parameters of a request or of a tensor. Ignoring these would give another answer than was asked for."""
    for key in parameters.keys() & _UNSUPPORTED_PARAMETERS:
        if parameters[key]:
            raise InvalidRequest(f"Invalid parameter {key} - {_UNSUPPORTED_PARAMETERS[key]}")


def whole_number(parameters: Parameters, key: str) -> int:
    value = parameters.get(key, 0)
    if type(value) is not int or not 0 <= value < 2**64:
        raise InvalidRequest(f"Invalid parameter {key} - Expected: a whole number, 0 or more; Actual: {brief(value)}")
    return value


def wanted_output(name: str, parameters: Parameters) -> WantedOutput:
    return WantedOutput(name, whole_number(parameters, "classification"))
