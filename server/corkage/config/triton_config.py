"""Triton's config.pbtxt, which lies beside a model's versions."""

from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.json_format import MessageToDict
from pydantic import ValidationError

from corkage.config import triton_messages as messages
from corkage.config.kind_settings import LONGEST_QUEUE_DELAY_MICROSECONDS, DynamicBatching
from corkage.config.pbtxt import parse_pbtxt
from corkage.config.text_files import read_text
from corkage.config.version_policy import VersionPolicy
from corkage.errors import LoadError

TRITON_CONFIG = "config.pbtxt"
# These keys are ignored without a warning, because the model's own file gives the same information.
_REDUNDANT_KEYS = ("input.data_type", "output.data_type")


@dataclass(frozen=True)
class TritonConfig:
    """The parts of config.pbtxt that Corkage uses. Two are equal if they give the same loaded version."""

    model_file: str = ""
    batching: DynamicBatching | None = None
    # The keys are the names of outputs.
    label_files: dict[str, str] = field(default_factory=dict)
    version_policy: VersionPolicy | None = field(default=None, compare=False)
    warning: str | None = field(default=None, compare=False)
    # These three only describe the file.
    exists: bool = field(default=False, compare=False)
    unused_keys: tuple[str, ...] = field(default=(), compare=False)
    outputs: tuple[str, ...] = field(default=(), compare=False)


def read_triton_config(path: Path) -> TritonConfig:
    """Raises LoadError if the file cannot be read, since it may choose the version, the model's file or its labels."""
    config = messages.Config()
    try:
        unknown = [key.path for key in parse_pbtxt(read_text(path), config)]
    except (text_format.ParseError, RecursionError) as error:
        raise LoadError(f"{path.name}:{str(error)[:400]}") from None
    policy = MessageToDict(config.version_policy, preserving_proto_field_name=True)
    if "specific" in policy:
        # Triton allows a version 0, but Corkage's versions start at 1.
        policy["specific"]["versions"] = [number for number in config.version_policy.specific.versions if number]
    # Any other backend only names an engine for the model's file. This one's code may lie beside files that it loads.
    is_python = config.backend == "python"
    unknown += ["backend"] if config.HasField("backend") and not is_python else []
    unused = tuple(key for key in dict.fromkeys(unknown) if key not in _REDUNDANT_KEYS)
    delay = min(config.dynamic_batching.max_queue_delay_microseconds, LONGEST_QUEUE_DELAY_MICROSECONDS)
    batching = {"max_batch_size": config.max_batch_size, "max_queue_delay_microseconds": delay}
    merges_requests = config.HasField("dynamic_batching") and config.max_batch_size != 0
    try:
        return TritonConfig(
            config.default_model_filename or ("model.py" if is_python else ""),
            DynamicBatching.model_validate(batching) if merges_requests else None,
            {output.name: output.label_filename for output in config.output if output.label_filename},
            VersionPolicy.model_validate(policy) if policy else None,
            f"these keys of {TRITON_CONFIG} have no effect: {', '.join(unused)}" if unused else None,
            exists=True,
            unused_keys=unused,
            outputs=tuple(output.name for output in config.output),
        )
    except ValidationError as failure:
        problem = failure.errors()[0]
        raise LoadError(f"{path.name}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
