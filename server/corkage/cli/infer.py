"""`corkage infer URL MODEL FILE...`"""

import csv
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from corkage.cli.flags import Parser
from corkage.cli.remote import add_request_arguments, connect, positive
from corkage.cli.tables import print_table
from corkage.errors import UsageError
from corkage.runtime.output_files import is_stream, write_output
from corkage.tools.answers import as_npz, is_streaming, savable
from corkage.tools.strict_json import json_line
from corkage_client import Client, Outputs
from corkage_client.tables.answers import readable
from corkage_client.wire.datatypes import DATATYPES, Array

_EXAMPLES = """examples:
  corkage infer http://localhost:8000 resnet cat.jpg dog.jpg --top 3
  corkage infer http://localhost:8000 churn customers.csv --output scored.csv
  corkage infer http://localhost:8000 resnet photos/ --top 5 --softmax --output classes.csv
  corkage infer grpc://localhost:9000 minilm input_ids=ids.npy attention_mask=mask.npy --output answer.npz
  corkage infer http://localhost:8000 embed --text "A glass of wine" --json"""
_SHOWN_VALUES = 8
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


def run(arguments: Sequence[str]) -> int:
    given = _parser().read(arguments)
    if not given["files"] and not given["text"]:
        raise UsageError("give a FILE or --text; see corkage infer --help")
    if given["softmax"] and not given["top"]:
        raise UsageError("--softmax needs --top")
    paths = [
        path for path in map(Path, given["files"]) if path.suffix.lower() in _TABLE_SUFFIXES or os.path.isdir(path)
    ]
    if paths:
        _score(paths[0], given)
    else:
        _send_each(given)
    return 0


def _parser() -> Parser:
    usage = "corkage infer URL MODEL FILE... [FLAG ...]"
    parser = Parser(
        "corkage infer", "Sends files to a model, or scores a table or a folder of images.", _EXAMPLES, usage
    )
    add_request_arguments(parser, "A .csv, .tsv or .parquet file, or a folder of images, is scored row by row.")
    parser.add_argument("--outputs", type=_names, metavar="A,B", help="Only these of the model's outputs.")
    parser.add_argument("--top", type=positive(int), metavar="K", help="Give the K best classes in place of scores.")
    parser.add_argument("--softmax", action="store_true", help="Make probabilities of those classes' logits.")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print a line of JSON for each answer or row.")
    saved = "A .csv or .parquet file for rows. Otherwise a .npz file, with several answers as 0/NAME, 1/NAME."
    form.add_argument("--output", metavar="FILE", help=saved)
    rows = parser.add_argument_group("tables")
    rows.add_argument(
        "--header", type=int, metavar="ROW", help="The header's row in a CSV file, or 0 for none. Default: found."
    )
    rows.add_argument("--columns", type=_names, metavar="A,B", help="The columns to send, in order.")
    rows.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="A point or a comma, if a CSV file leaves it open."
    )
    rows.add_argument(
        "--quotes",
        choices=["standard", "none"],
        metavar="KIND",
        help="standard if quotes enclose cells, or none if they are text. For a file that leaves it open.",
    )
    rows.add_argument(
        "--batch_size", type=positive(int), metavar="N", help="The most rows in a request. Default: what is quick."
    )
    return parser


def _names(text: str) -> list[str]:
    """A name with a comma goes in quotes, as in a CSV file."""
    return next(csv.reader([text], skipinitialspace=True), [])


def _score(path: Path, given: dict[str, Any]) -> None:
    if len(given["files"]) + len(given["text"]) > 1:
        raise UsageError(f"{path} is scored row by row, so give it alone")
    if (output := given["output"]) and not (output.lower().endswith((".csv", ".parquet")) or is_stream(Path(output))):
        raise UsageError("for rows, --output takes a name that ends in .csv or .parquet; for JSON, use --json")
    _spare_inputs([path], output)
    if not find_spec("pyarrow"):
        raise UsageError('a table or a folder needs the extra tables: pip install ".[tables]"')
    from corkage.cli.score import score

    with connect(Client, given) as client:
        score(client, path, given)


def _spare_inputs(paths: Iterable[Path], output: str | None) -> None:
    for path in paths:
        if os.path.isfile(path) and output and os.path.exists(output) and path.samefile(output):
            raise UsageError(f"--output would replace {path}; choose another name")


def _send_each(given: dict[str, Any]) -> None:
    # This imports much of the server, which a table does not have to wait for.
    from corkage.config.kind_settings import split_named_file
    from corkage.verification.request_files import read_requests

    if flag := next(
        (flag for flag in ("header", "columns", "decimal", "quotes", "batch_size") if given[flag] is not None), None
    ):
        raise UsageError(f"--{flag} is for a table")
    if given["output"] and not (given["output"].endswith(".npz") or is_stream(Path(given["output"]))):
        raise UsageError(
            "--output takes a name that ends in .npz, unless a table or a folder is scored; for JSON, use --json"
        )
    if given["output"] and given["top"]:
        raise UsageError("a .npz file cannot hold what --top gives; use --json")
    _spare_inputs((split_named_file(each)[1] for each in given["files"]), given["output"])
    saved: dict[str, Array] = {}
    with connect(Client, given) as client:
        model = client.model_metadata(given["model"], version=given["model_version"])
        requests = read_requests(given["files"], given["text"], model)
        if given["top"]:
            return _show_classes(client, requests, given)
        options = {"version": given["model_version"], "outputs": given["outputs"] or ()}
        streams = is_streaming(client, given["model"], given["model_version"])
        for index, (label, inputs) in enumerate(requests):
            ask: Any = client.stream if streams else client.infer
            answers = ask(given["model"], inputs, **options)
            for count, outputs in enumerate(answers if streams else [answers]):
                if given["output"]:
                    prefix = f"{index}/" * (len(requests) > 1) + f"{count}/" * streams
                    saved |= {prefix + name: savable(name, array) for name, array in outputs.items()}
                elif given["json"]:
                    print(json_line({name: readable(array).tolist() for name, array in outputs.items()}), flush=True)
                else:
                    _show(label, outputs)
    if given["output"]:
        write_output(Path(given["output"]), as_npz(saved))
    return None


def _show_classes(client: Client, requests: list[tuple[str, Any]], given: dict[str, Any]) -> None:
    output, *others = given["outputs"] or [None]
    if others:
        raise UsageError("--top works on one output")
    options = {"version": given["model_version"], "top_k": given["top"], "output": output}
    for label, inputs in requests:
        rows = client.classify(given["model"], inputs, softmax=given["softmax"], **options)
        if given["json"]:
            print(json_line({"classes": [list(map(asdict, row)) for row in rows]}), flush=True)
            continue
        for number, row in enumerate(rows):
            cells = [(f"{each.score:.6f}", each.index, each.label) for each in row]
            print_table(label + f", row {number}" * (len(rows) > 1), cells, ("Score", "Class", "Label"))


def _as_text(array: Array) -> Array:
    if array.dtype != object:
        return array
    return np.array([item.decode(errors="backslashreplace") for item in array.flat], object).reshape(array.shape)


def _show(label: str, outputs: Outputs) -> None:
    rows = [(name, DATATYPES.get(x.dtype, "BYTES"), str(list(x.shape)), _summary(x)) for name, x in outputs.items()]
    print_table(label, rows, ("Output", "Datatype", "Shape", "Values"))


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
