"""`corkage devices`"""

import json
from collections.abc import Sequence

from corkage.cli.flags import Parser
from corkage.cli.tables import print_table
from corkage.engines.inventory import describe_devices


def run(arguments: Sequence[str]) -> int:
    parser = Parser("corkage devices", "Lists this machine's devices and their properties.")
    parser.add_argument("--json", action="store_true", help="Print what GET /v2/devices answers.")
    as_json = parser.read(arguments)["json"]
    described = describe_devices()
    if as_json:
        print(json.dumps(described, indent=2))
        return 0
    for device in described["devices"]:
        print_table(
            f"{device['name']}: {device['properties'].get('FULL_DEVICE_NAME', '')}", device["properties"].items()
        )
    print(f"Default device: {described['default_device']}. Usable CPU cores: {described['usable_cores']}.")
    return 0
