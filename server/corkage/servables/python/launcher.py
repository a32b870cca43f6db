"""The script that a handler's process starts with.

That process may run in an environment which lacks Corkage. It gets the server's own two packages, and nothing else
from the server's environment. `multiprocessing` runs this file again in the processes that it spawns.
"""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location


def _import_package(path: str) -> None:
    spec = spec_from_file_location(os.path.basename(os.path.dirname(path)), path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ in ("__main__", "__mp_main__"):
    for variable in ("CORKAGE_CLIENT_PACKAGE", "CORKAGE_PACKAGE"):
        _import_package(os.environ[variable])

if __name__ == "__main__":
    from corkage.servables.python.host import main

    main()
