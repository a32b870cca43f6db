"""Turns an engine's exceptions into messages that a person can act on."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from corkage.errors import CorkageError, InferenceFailed, InvalidRequest, LoadError

# These match locations in the engine's own C++ source, which say nothing about the model.
_SOURCE_LOCATIONS = re.compile(
    r"Exception from \S+:\d+:|Check '.*?' failed at \S+:\d+:|\[ONNXRuntimeError\] : \d+ : \w+ :"
    r"|\S+\.(?:cc|h):\d+ (?:[^()\n]*\([^()\n]*\)(?: const)?(?: \[with .*?\])?)?"
)
# These phrases mean that the request is to blame. Ports cannot express that two inputs must agree, or that an index
# must be in range, so the engines only find out as they run.
_CAUSED_BY_INPUTS = re.compile(
    r"INVALID_ARGUMENT|broadcast|shape infer|mismatch|cannot be reshaped|conflicts with the reshape pattern"
    r"|While validating node|out of (?:data )?bounds|Invalid input shape|Non concat axis"
    r"|incompatible|new dims are undefined|overflow while multiplying|exceeds? (?:the axis|data size)"
    r"|should not be greater than|out of range|Division by 0|failed to prepare|!= zero_point",
    re.IGNORECASE,
)
_LONGEST_MESSAGE = 1500


def plain_message(error: BaseException) -> str:
    text = " ".join(_SOURCE_LOCATIONS.sub("", str(error)).split()) or type(error).__name__
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."


def inference_error(error: Exception) -> CorkageError:
    if _CAUSED_BY_INPUTS.search(str(error)):
        return InvalidRequest(f"The model cannot run on these inputs - {plain_message(error)}")
    return InferenceFailed(f"Inference failed - {plain_message(error)}")


@contextmanager
def as_load_error() -> Iterator[None]:
    """Whatever an engine or a file makes a load raise, only that model fails."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        logging.getLogger(__name__).debug("A load raised", exc_info=True)
        raise LoadError(plain_message(error)) from None
