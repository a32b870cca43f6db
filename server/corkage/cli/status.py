"""`corkage status URL`"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from corkage.cli.flags import Parser
from corkage.cli.remote import add_connection_arguments, connect, reporting_errors
from corkage.cli.tables import print_table
from corkage_client import Client, Error, ModelStatus


def run(arguments: Sequence[str]) -> int:
    parser = Parser(
        "corkage status",
        "Lists a server's models, with their versions, devices and failures. Exits with 1 if any has failed.",
        "example:\n  corkage status http://localhost:8000",
        usage="corkage status URL [FLAG ...]",
    )
    add_connection_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    given = parser.read(arguments)
    with reporting_errors(), connect(Client, given, retries=0) as client:
        server, is_ready = client.server_metadata(), client.is_ready()
        rows = [asdict(status) | _placement(client, status) for status in client.status()]
    if given["json"]:
        print(json.dumps({"server": server, "ready": is_ready, "models": rows}, indent=2))
    else:
        title = f"{server['name']} {server['version']} at {given['url']} is {'ready' if is_ready else 'not ready'}"
        columns = ("name", "version", "state", "backend", "devices", "reason")
        print_table(title, [[row[key] for key in columns] for row in rows], [key.capitalize() for key in columns])
    reasons = [row["reason"] for row in rows if row["reason"] not in ("", "unloaded")]
    return int(any(not reason.startswith("Warning: ") for reason in reasons))


def _placement(client: Client, status: ModelStatus) -> dict[str, Any]:
    try:
        runtime = client.runtime(status.name, version=status.version) if status.state == "READY" else {}
    except Error:
        # The model was unloaded a moment ago, or the server is not Corkage.
        runtime = {}
    return {"backend": runtime.get("backend", ""), "devices": runtime.get("execution_devices", [])}
