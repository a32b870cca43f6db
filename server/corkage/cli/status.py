"""`corkage status [URL] [MODEL]`"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from corkage.cli.flags import Parser
from corkage.cli.model_report import show_model
from corkage.cli.remote import add_connection_arguments, connect
from corkage.cli.tables import print_report, print_table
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
        if given["model"]:
            report = model_report(client, given["model"])
            rows, show = report["versions"], show_model
        else:
            report = server_report(client)
            rows, show = report["models"], partial(_show_server, given["url"])
    print_report(report, show, as_json=given["json"])
    reasons = [row["reason"] for row in rows]
    return int(any(reason not in ("", "unloaded") and not reason.startswith("Warning: ") for reason in reasons))


def _show_server(url: str, report: dict[str, Any]) -> None:
    server = report["server"]
    title = f"{server['name']} {server['version']} at {url} is {'ready' if report['ready'] else 'not ready'}"
    columns = ("name", "version", "state", "backend", "devices", "checked", "reason")
    rows = [row | {"devices": "not loaded"} if row["loaded"] is False else row for row in report["models"]]
    rows = [row | {"checked": f"{row['spot_checks']['checked']:.0f}" if row["spot_checks"] else ""} for row in rows]
    print_table(title, [[row[key] for key in columns] for row in rows], [key.capitalize() for key in columns])
