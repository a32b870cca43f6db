"""`corkage devices`"""

from collections.abc import Sequence
from typing import Any

from corkage.cli.flags import Parser
from corkage.cli.tables import print_report, print_table
from corkage.engines.inventory import describe_devices


def run(arguments: Sequence[str]) -> int:
    parser = Parser("corkage devices", "Lists this machine's devices and their properties.")
    parser.add_argument("--json", action="store_true", help="Print what GET /v2/devices answers.")
    given = parser.read(arguments)
    print_report(describe_devices(), _show, as_json=given["json"])
    return 0


def _show(described: dict[str, Any]) -> None:
    for device in described["devices"]:
        print_table(
            f"{device['name']}: {device['properties'].get('FULL_DEVICE_NAME', '')}", device["properties"].items()
        )
    print(f"Default device: {described['default_device']}. Usable CPU cores: {described['usable_cores']}.")
