"""`corkage status [URL] [MODEL]`"""

import json
import re
from collections.abc import Sequence
from typing import Any

from corkage.cli.flags import Parser
from corkage.cli.model_report import show_model
from corkage.cli.remote import add_connection_arguments, connect
from corkage.cli.tables import print_table
from corkage.tools.status import model_report, server_report
from corkage_client import Client

_LOCAL_SERVER = "http://localhost:8000"


def run(arguments: Sequence[str]) -> int:
    parser = Parser(
        "corkage status",
        "Lists a server's models, with their versions, devices and failures. Exits with 1 if any has failed.\n"
        f"Given a model, it shows its routing and where its time goes. Without a URL, it asks {_LOCAL_SERVER}.",
        "examples:\n  corkage status grpc://localhost:9000\n  corkage status resnet",
        usage="corkage status [URL] [MODEL] [FLAG ...]",
    )
    add_connection_arguments(parser, is_url_optional=True)
    parser.add_argument("model", metavar="MODEL", nargs="?", help="The one model to show.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    given = parser.read(arguments)
    # An address without its scheme is still taken for a URL, so that the mistake is named.
    if not given["model"] and not re.search(r"://|:\d+/?$", given["url"] or ""):
        given["url"], given["model"] = _LOCAL_SERVER, given["url"]
    with connect(Client, given, retries=0) as client:
        reasons = _show_one(client, given) if given["model"] else _show_all(client, given)
    return int(any(reason not in ("", "unloaded") and not reason.startswith("Warning: ") for reason in reasons))


def _show_one(client: Client, given: dict[str, Any]) -> list[str]:
    report = model_report(client, given["model"])
    if given["json"]:
        print(json.dumps(report, indent=2))
    else:
        show_model(report)
    return [version["reason"] for version in report["versions"]]


def _show_all(client: Client, given: dict[str, Any]) -> list[str]:
    report = server_report(client)
    server, is_ready, rows = report["server"], report["ready"], report["models"]
    if given["json"]:
        print(json.dumps(report, indent=2))
    else:
        title = f"{server['name']} {server['version']} at {given['url']} is {'ready' if is_ready else 'not ready'}"
        columns = ("name", "version", "state", "backend", "devices", "reason")
        shown = [row | {"devices": "not loaded"} if row["loaded"] is False else row for row in rows]
        print_table(title, [[row[key] for key in columns] for row in shown], [key.capitalize() for key in columns])
    return [row["reason"] for row in rows]
