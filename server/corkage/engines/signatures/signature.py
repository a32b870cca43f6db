"""The one way of calling a model that is served."""

from dataclasses import dataclass, field

from corkage.errors import InvalidRequest, short_repr
from corkage.tensors.tensor import Tensor

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Signature:
    # None if the file has no signatures, so that a request may name any.
    name: str | None = None
    # The file's other signatures, which are not served.
    others: tuple[str, ...] = ()
    # For each of the signature's names for a port, the name of its tensor, where OpenVINO knows only that.
    input_names: dict[str, str] = field(default_factory=dict)
    output_names: dict[str, str] = field(default_factory=dict)
    # For the inputs that a request may leave out, by their names.
    defaults: dict[str, Tensor] = field(default_factory=dict)
    # What OpenVINO has to read in the file's place.
    rewritten: bytes | None = None

    def require(self, name: str) -> None:
        if self.name is not None and name not in (self.name, DEFAULT_SIGNATURE):
            advice = f"; to serve {short_repr(name)}, export it as a model of its own" if name in self.others else ""
            raise InvalidRequest(f"Invalid signature_name - Expected: {self.name}; Actual: {short_repr(name)}{advice}")
