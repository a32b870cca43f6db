"""`corkage infer URL MODEL FILE...`"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from corkage.cli.flags import Parser
from corkage.cli.remote import add_connection_arguments, connect, positive, reporting_errors
from corkage.cli.tables import print_table
from corkage.config.flags import UsageError
from corkage.errors import CorkageError
from corkage.request_files import FILES_HELP, read_requests
from corkage_client import Client, InvalidRequest, NotFound, Outputs
from corkage_client.wire.datatypes import DATATYPES, FLOATS, NUMPY_TYPES, Array

_EXAMPLES = """examples:
  corkage infer http://localhost:8000 resnet cat.jpg dog.jpg --top 3
  corkage infer grpc://localhost:9000 minilm input_ids=ids.npy attention_mask=mask.npy --output answer.npz
  corkage infer http://localhost:8000 embed --text "A glass of wine" --json"""
_SHOWN_VALUES = 8


def run(arguments: Sequence[str]) -> int:
    parser = Parser(
        "corkage infer", "Sends files to a model.", _EXAMPLES, usage="corkage infer URL MODEL FILE... [FLAG ...]"
    )
    add_connection_arguments(parser)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("files", metavar="FILE", nargs="*", help=FILES_HELP)
    parser.add_argument("--text", action="append", default=[], help="A request with this text. May be repeated.")
    parser.add_argument("--model_version", metavar="N", help="A number or a label. Default: the server's choice.")
    parser.add_argument("--top", type=positive(int), metavar="K", help="Give the K best classes in place of scores.")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print a line of JSON for each answer.")
    form.add_argument(
        "--output", metavar="FILE.npz", help="Save the outputs. Several answers are saved as 0/NAME, 1/NAME."
    )
    given = parser.read(arguments)
    if not given["files"] and not given["text"]:
        raise UsageError("give a FILE or --text; see corkage infer --help")
    if given["output"] and not given["output"].endswith(".npz"):
        raise UsageError("--output takes a name that ends in .npz; for JSON, use --json")

    saved: dict[str, Any] = {}
    with reporting_errors(), connect(Client, given) as client:
        model = client.model_metadata(given["model"], version=given["model_version"])
        requests = read_requests(given["files"], given["text"], model)
        options = {"version": given["model_version"], "top_k": given["top"]}
        if given["top"]:
            numeric = [name for name, port in model.outputs.items() if port.datatype in NUMPY_TYPES]
            options["outputs"] = [name for name in numeric if model.outputs[name].datatype in FLOATS] or numeric
        streams = not given["top"] and _streams(client, given)
        for index, (label, inputs) in enumerate(requests):
            answers: Iterable[Outputs]
            if streams:
                answers = client.stream(given["model"], inputs, version=given["model_version"])
            else:
                answers = [client.infer(given["model"], inputs, **options)]
            for count, outputs in enumerate(answers):
                if given["output"]:
                    prefix = f"{index}/" * (len(requests) > 1) + f"{count}/" * streams
                    saved |= {prefix + name: _savable(array) for name, array in outputs.items()}
                elif given["json"]:
                    print(json.dumps({name: _as_text(array).tolist() for name, array in outputs.items()}), flush=True)
                else:
                    _show(label, outputs, ranked=bool(given["top"]))
    if given["output"]:
        try:
            np.savez(given["output"], **saved)
        except OSError as error:
            raise CorkageError(f"{given['output']}: {error.strerror}") from None
    return 0


def _streams(client: Client, given: dict[str, Any]) -> bool:
    try:
        config = client.model_config(given["model"], version=given["model_version"])
    except (NotFound, InvalidRequest):
        # Not every KServe server has the model config call.
        return False
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def _as_text(array: Array) -> Array:
    if array.dtype != object:
        return array
    return np.array([item.decode(errors="backslashreplace") for item in array.flat], object).reshape(array.shape)


def _savable(array: Array) -> Array:
    """The array in a type that `np.load` reads without pickle or ml_dtypes."""
    if array.dtype == object:
        return array.astype(bytes)
    return array.astype(np.float32) if array.dtype == NUMPY_TYPES["BF16"] else array


def _show(label: str, outputs: Outputs, *, ranked: bool) -> None:
    if not ranked:
        rows = [(name, DATATYPES.get(x.dtype, "BYTES"), str(list(x.shape)), _summary(x)) for name, x in outputs.items()]
        print_table(label, rows, ("Output", "Datatype", "Shape", "Values"))
        return
    for name, classes in outputs.items():
        for number, row in enumerate(table := np.atleast_2d(_as_text(classes))):
            title = f"{label}: {name}" + (f", row {number}" if len(table) > 1 else "")
            print_table(title, [entry.split(":", 2) for entry in row], ("Score", "Class", "Label"))


def _summary(array: Array) -> str:
    first = _as_text(array.ravel()[:_SHOWN_VALUES]).tolist()
    shown = ", ".join(f"{value:.4g}" if isinstance(value, float) else repr(value)[:200] for value in first)
    if array.size <= _SHOWN_VALUES:
        return shown
    if array.dtype == object:
        return f"{shown}, ..."
    numbers = array.astype(np.float64)
    extent = f"min {numbers.min():.4g}, mean {numbers.mean():.4g}, max {numbers.max():.4g} at {numbers.argmax()}"
    return f"{shown}, ...\n{extent}"
