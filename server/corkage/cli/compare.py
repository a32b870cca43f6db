"""`corkage compare URL MODEL FILE...`"""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from corkage.cli.flags import Parser
from corkage.cli.remote import add_request_arguments, connect, positive
from corkage.cli.tables import figure, print_report, print_table
from corkage.errors import CorkageError, UsageError
from corkage.tools.comparing.sides import Side, ask_both
from corkage.tools.comparing.summary import Limits, summarize
from corkage.verification.comparison import TOLERANCES
from corkage_client import Client

_DESCRIPTION = """\
Sends the same files to two versions, models or servers, and shows how far the other's answers are from the first's.
Exits with 0 if they agree, with 1 if they differ or a request fails, and with 2 if nothing could be compared."""
_EXAMPLES = """examples:
  corkage compare http://localhost:8000 resnet images/*.jpg --model_version stable --other_version canary
  corkage compare http://localhost:8000 resnet images/*.jpg --other_model resnet-int8 --min_top_class 0.98
  corkage compare grpc://ovms:9000 resnet samples/*.npy --other_url grpc://localhost:9000"""
_CANNOT_COMPARE = 2


def run(arguments: Sequence[str]) -> int:
    given = _parser().read(arguments)
    if not given["files"] and not given["text"]:
        raise UsageError("give a FILE or --text; see corkage compare --help")
    first = given["url"], given["model"], given["model_version"]
    other = given["other_url"] or first[0], given["other_model"] or first[1], given["other_version"]
    if other == first:
        raise UsageError("both sides are the same; give --other_version, --other_model or --other_url")
    limits = Limits(given["tolerance"], given["min_top_class"])
    if limits == (None, None):
        limits = Limits(TOLERANCES["FP32"], None)

    with ExitStack() as stack:
        client = other_client = stack.enter_context(connect(Client, given, retries=0))
        if other[0] != first[0]:
            # One server's key is never sent to another.
            options = given | {"url": other[0]}
            other_client = stack.enter_context(connect(Client, options, "CORKAGE_OTHER_API_KEY", retries=0))
        try:
            sides = Side(client, *first), Side(other_client, *other)
            cases = ask_both(sides, given["files"], given["text"], given["repeat"])
        except CorkageError as error:
            print(f"corkage: {error}", file=sys.stderr)
            return _CANNOT_COMPARE
    report = summarize(sides, cases, limits, given["worst"])
    print_report(report, _show, as_json=given["json"])
    return int(not report["agree"])


def _parser() -> Parser:
    parser = Parser("corkage compare", _DESCRIPTION, _EXAMPLES, usage="corkage compare URL MODEL FILE... [FLAG ...]")
    add_request_arguments(parser)
    parser.add_argument(
        "--repeat", type=positive(int), default=1, metavar="N", help="Time each request this often. Default: 1."
    )
    parser.add_argument("--worst", type=positive(int), default=5, metavar="N", help="Cases to list. Default: 5.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")

    other = parser.add_argument_group("the other side", "Another server's API key is read from CORKAGE_OTHER_API_KEY.")
    other.add_argument("--other_url", metavar="URL", help="Any KServe server. Default: the same one.")
    other.add_argument("--other_model", metavar="MODEL", help="The other model. Default: the same name.")
    other.add_argument("--other_version", metavar="N", help="A number or a label. Default: the server's choice.")

    limits = parser.add_argument_group("what counts as agreeing")
    limits.add_argument(
        "--tolerance",
        type=_up_to(10**9),
        metavar="SHARE",
        help="How far floats may differ, as a share of the output's largest value. Other types must be equal. "
        f"Default: {TOLERANCES['FP32']}, or no limit for scores if --min_top_class is given.",
    )
    limits.add_argument(
        "--min_top_class", type=_up_to(1), metavar="SHARE", help="The share of rows that must keep their top class."
    )
    return parser


def _up_to(most: int) -> Any:
    def share(text: str) -> float:
        if not 0 <= (number := float(text)) <= most:
            raise ValueError
        return number

    return share


def _show(report: dict[str, Any]) -> None:
    rows = [
        [title, side["url"], side["model"], side["versions"], side["calls"]]
        + [figure(side[key], ".2f") for key in ("median_ms", "p95_ms", "slowest_ms")]
        for title, side in zip(("First", "Other"), report["sides"], strict=True)
    ]
    print_table("Latency", rows, ("Side", "Server", "Model", "Version", "Calls", "Median ms", "95% ms", "Slowest ms"))
    rows = [
        [
            each["name"],
            f"{each['agreeing']} of {each['compared']}",
            figure(each["largest_difference"], ".3g"),
            figure(each["same_top_class"], ".2%"),
        ]
        for each in report["outputs"]
    ]
    if rows:
        print_table("Agreement", rows, ("Output", "Agreeing", "Largest difference", "Same top class"))
    if report["worst"]:
        print_table("Worst cases", [list(case.values()) for case in report["worst"]], ("Request", "Finding"))
    count = report["requests"]
    agreed = f"They agree on {'the request' if count == 1 else f'all {count} requests'}."
    print(f"They do not agree: {'; '.join(report['objections'])}." if report["objections"] else agreed)
