"""`corkage bench URL MODEL`"""

import asyncio
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import uvloop
from tqdm import tqdm

from corkage.cli.flags import Parser
from corkage.cli.latency_plot import Curve, Point, add_plot_argument, save_plot
from corkage.cli.remote import (
    add_request_arguments,
    add_shape_argument,
    connect,
    positive,
    require_chat,
)
from corkage.cli.tables import figure, print_report, print_table
from corkage.errors import UsageError
from corkage.tools.benchmarking import load_generation
from corkage.tools.benchmarking.tensor_load import tensor_call
from corkage.tools.benchmarking.token_load import DEFAULT_TOKENS, TokenLoad, only_generates_text
from corkage_client.chat import ChatClient

_EXAMPLES = """examples:
  corkage bench grpc://localhost:9000 resnet --plot resnet.svg
  corkage bench http://localhost:8000 minilm --shape "(1,16)" --rate 50,100,200
  corkage bench http://localhost:8000 qwen --max_tokens 128 --concurrency 1,8 --seconds 20"""
_COLUMNS = {
    "tokens_per_second": "Tokens/s",
    "first_token_p50_ms": "First token p50 ms",
    "first_token_p95_ms": "First token p95 ms",
    "requests_per_second": "Requests/s",
    **{f"p{percentile}_ms": f"p{percentile} ms" for percentile in (50, 95, 99)},
}


def run(arguments: Sequence[str]) -> int:
    description = "Measures a model's throughput and latency. Without files, it makes inputs up from the metadata."
    parser = Parser("corkage bench", description, _EXAMPLES, usage="corkage bench URL MODEL [FILE ...] [FLAG ...]")
    add_request_arguments(parser, "They are sent in turn.")
    add_shape_argument(parser, "--shape")
    of_tokens = f"Send chats, each for an answer of this length. Default for a language model: {DEFAULT_TOKENS}."
    parser.add_argument("--max_tokens", type=positive(int), metavar="N", help=of_tokens)
    load = parser.add_mutually_exclusive_group()
    load.add_argument(
        "--concurrency",
        type=_list_of(int),
        default=[1, 2, 4, 8, 16],
        metavar="N,...",
        help="The numbers of clients to try. Default: 1,2,4,8,16.",
    )
    load.add_argument("--rate", type=_list_of(float), metavar="N,...", help="Requests per second, whatever comes back.")
    parser.add_argument("--seconds", type=positive(float), default=3, help="For each step. Default: 3.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_plot_argument(parser)
    given = parser.read(arguments)

    results = uvloop.run(_measure(given))
    title = f"{given['model']} at {given['url']}"
    print_report(results, partial(_show, title), as_json=given["json"])
    if given["plot"]:
        save_plot(given["plot"], title, [_curve(percentile, results) for percentile in ("p99", "p95", "p50")])
    return 0


def _curve(percentile: str, results: list[dict[str, Any]]) -> Curve:
    points = []
    for result in results:
        if (milliseconds := result[f"{percentile}_ms"]) is not None:
            note = f"{result['concurrency']} at once" if percentile == "p99" and "concurrency" in result else ""
            points.append(Point(result["requests_per_second"], milliseconds, note))
    return Curve(percentile, points)


def _list_of(kind: type[int] | type[float]) -> Any:
    def positive_numbers(text: str) -> list[float]:
        return [positive(kind)(part) for part in text.split(",")]

    positive_numbers.__name__ = "list of positive"
    return positive_numbers


async def _measure(given: dict[str, Any]) -> list[dict[str, Any]]:
    # Retries are off, because they would hide refusals as extra latency.
    async with connect(ChatClient, given, retries=0) as client:
        model, version, tokens = given["model"], given["model_version"], None
        if given["max_tokens"] or await only_generates_text(client, model, version):
            if given["files"] or given["shape"] or version:
                raise UsageError("a language model takes its prompts from --text, and no files, shape or version")
            require_chat(client)
            tokens = TokenLoad(client, model, given["text"], given["max_tokens"] or DEFAULT_TOKENS, given["timeout"])
            call: load_generation.Call = tokens.call
            await call()
        else:
            call = await tensor_call(client, model, version, given["files"], given["text"], given["shape"])
        await load_generation.with_concurrency(call, 1, min(given["seconds"] / 3, 1))
        measure: Any = load_generation.at_rate if given["rate"] else load_generation.with_concurrency
        steps, results = given["rate"] or given["concurrency"], []
        with tqdm(
            total=len(steps) * given["seconds"], bar_format="{desc} {bar} {remaining} left", leave=False, disable=None
        ) as bar:
            for step in steps:
                bar.set_description_str(f"{step:g} {'per second' if given['rate'] else 'at once'}")
                if tokens:
                    tokens.start_counting()
                measuring = asyncio.create_task(measure(call, step, given["seconds"]))
                while not (await asyncio.wait([measuring], timeout=0.25))[0]:
                    bar.update(min(0.25, (bar.total or 0) - bar.n))
                results.append(measuring.result() | (tokens.figures() if tokens else {}))
        return results


def _show(title: str, results: list[dict[str, Any]]) -> None:
    load = "rate" if "rate" in results[0] else "concurrency"
    columns = {key: header for key, header in _COLUMNS.items() if key in results[0]}
    rows = [
        [
            f"{result[load]:g}{'*' * result['client_is_bottleneck']}",
            *(figure(result[key], ".2f" if key.endswith("_ms") else ".1f") for key in columns),
            result["failed"],
        ]
        for result in results
    ]
    print_table(title, rows, (load.capitalize(), *columns.values(), "Failed"))
    if any(result["client_is_bottleneck"] for result in results):
        print("* This client was the bottleneck, so the server may do more. Run several, or use larger batches.")
    for text in dict.fromkeys(text for result in results for text in result["errors"]):
        print(f"Failed: {text!a}", file=sys.stderr)
