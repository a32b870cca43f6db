"""The TensorFlow signature under which a model is served."""

from dataclasses import dataclass, field

from corkage.errors import InvalidRequest, short_repr
from corkage.tensors.tensor import Tensor

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Signature:
    """What a model file says about the one signature that is served. Formats without signatures use the defaults."""

    # The name is None if the file has no signatures, and a request may then name any.
    name: str | None = None
    # These are the file's other signatures, which are not served.
    others: tuple[str, ...] = ()
    # These map the signature's port names to tensor names, for formats in which OpenVINO knows only the latter.
    input_names: dict[str, str] = field(default_factory=dict)
    output_names: dict[str, str] = field(default_factory=dict)
    # These are the values, by name, of the inputs that a request may leave out.
    defaults: dict[str, Tensor] = field(default_factory=dict)
    # If the model had to be changed, OpenVINO reads these bytes instead of the file.
    rewritten: bytes | None = None

    def require(self, name: str) -> None:
        if self.name is not None and name not in (self.name, DEFAULT_SIGNATURE):
            advice = f"; to serve {short_repr(name)}, export it as a model of its own" if name in self.others else ""
            raise InvalidRequest(f"Invalid signature_name - Expected: {self.name}; Actual: {short_repr(name)}{advice}")
