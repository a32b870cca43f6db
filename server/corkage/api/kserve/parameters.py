"""The parameters of a request and of its tensors that the server itself acts on."""

from corkage.config.unsupported import NO_SEQUENCES
from corkage.errors import InvalidRequest
from corkage.servables.interface import WantedOutput
from corkage.tensors.parameters import Parameters, whole_number
from corkage.tensors.shared_memory import SharedMemorySlice

_SEQUENCE_PARAMETERS = frozenset({"sequence_id", "sequence_start", "sequence_end"})


def refuse_unsupported(parameters: Parameters) -> None:
    """For the parameters of a request or of a tensor. Ignoring these would give another answer than was asked for."""
    for key in parameters.keys() & _SEQUENCE_PARAMETERS:
        if parameters[key]:
            raise InvalidRequest(f"Invalid parameter {key} - {NO_SEQUENCES}")


def wanted_output(name: str, parameters: Parameters) -> WantedOutput:
    return WantedOutput(name, whole_number(parameters, "classification"))


def shared_place(parameters: Parameters) -> SharedMemorySlice | None:
    """Where in shared memory a tensor with these parameters lies, if it does."""
    if "shared_memory_region" not in parameters and "shared_memory_byte_size" not in parameters:
        return None
    region = parameters.get("shared_memory_region")
    if type(region) is not str or "shared_memory_byte_size" not in parameters:
        raise InvalidRequest(
            "Invalid parameter - Expected: shared_memory_region as a string together with shared_memory_byte_size"
        )
    return SharedMemorySlice(
        region, *(whole_number(parameters, f"shared_memory_{key}") for key in ("offset", "byte_size"))
    )
