"""`target_device`: one device, or a virtual device over several."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from corkage.errors import LoadError, suggestion

VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")
# `-CPU` excludes a device from AUTO, and `GPU(4)` gives BATCH its size or MULTI its requests.
_MEMBER = re.compile(r"-?[A-Z][A-Z0-9_]*(\.\d+)?(\(\d+\))?")
_WHAT_TO_INSTALL = {
    "GPU": "An Intel GPU needs its OpenCL runtime (intel-opencl-icd) and access to /dev/dri",
    "NPU": "An Intel NPU needs its driver (intel-level-zero-npu) and access to /dev/accel",
    "CUDA": "CUDA needs an NVIDIA card with its driver, and onnxruntime-gpu installed in place of onnxruntime-openvino",
}


@dataclass(frozen=True, slots=True)
class Target:
    """A parsed `target_device`. `virtual` names the virtual device, such as AUTO, that spans the members."""

    members: tuple[str, ...]
    virtual: str | None = None
    # These devices were offered too, but this machine lacks them or they cannot run the model.
    absent: tuple[str, ...] = ()

    @property
    def devices(self) -> list[str]:
        return [member.partition("(")[0] for member in self.members if not member.startswith("-")]

    @property
    def is_cpu(self) -> bool:
        return not self.virtual and self.members == ("CPU",)

    @property
    def is_cuda(self) -> bool:
        return not self.virtual and family(self.members[0]) == "CUDA"

    def __str__(self) -> str:
        return ":".join(filter(None, [self.virtual, ",".join(self.members)]))


CPU = Target(("CPU",))


def family(device: str) -> str:
    return device.partition(".")[0]


def parse_target(text: str) -> Target:
    spelling = text.replace(" ", "").upper()
    head, colon, tail = spelling.partition(":")
    if head in VIRTUAL_DEVICES:
        target = Target(tuple(tail.split(",")) if colon else (), head)
    else:
        target = Target((spelling,))
    if not all(map(_MEMBER.fullmatch, target.members)) or (spelling.startswith("-")):
        raise ValueError("expected a device such as CPU, GPU.1, NPU or CUDA, or a list such as AUTO:GPU,CPU")
    if target.virtual and "CUDA" in map(family, target.devices):
        raise ValueError(f"CUDA is not an OpenVINO device, so {target.virtual} cannot use it")
    return target


def is_same_device(one: str, other: str) -> bool:
    """Whether both names mean one device. `GPU` is short for `GPU.0`."""
    return one.removesuffix(".0") == other.removesuffix(".0")


def resolve_target(target: Target, available: Sequence[str]) -> Target:
    """The target as this machine can run it. Raises LoadError for a missing device, unless AUTO has others left."""
    missing = [name for name in target.devices if not any(is_same_device(name, found) for found in available)]
    if missing and (target.virtual != "AUTO" or missing == target.devices):
        # With another card of its kind at hand, nothing needs installing.
        has_kind = family(missing[0]) in map(family, available)
        advice = None if has_kind else _WHAT_TO_INSTALL.get(family(missing[0]))
        raise LoadError(
            f"device {missing[0]} is not available{'' if advice or has_kind else suggestion(missing[0], available)}; "
            f"this machine has {', '.join(available)}{f'. {advice}' if advice else ''}"
        )
    if target.devices:
        present = tuple(member for member in target.members if member.partition("(")[0] not in missing)
        return replace(target, members=present, absent=tuple(missing))
    if target.virtual != "AUTO":
        raise LoadError(f"{target.virtual} needs its devices, as in {target.virtual}:GPU")
    # AUTO without devices follows OpenVINO's own order, which leaves the NPU out unless it is named.
    excluded = {member[1:] for member in target.members}
    candidates = [name for kind in ("GPU", "CPU") for name in available if family(name) == kind]
    members = tuple(name for name in candidates if not {name, family(name)} & excluded)
    if not members:
        raise LoadError(f"{target} leaves no device; this machine has {', '.join(available)}")
    return Target(members, "AUTO", absent=() if "GPU" in map(family, available) else ("GPU",))
