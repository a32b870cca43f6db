"""The entry point: picks a command, and turns mistakes into one line and an exit code."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import corkage_client
from corkage.errors import CorkageError, UsageError
from corkage.tools.wording import one_line

# Each is a module of this package with a `run(arguments)`. They load engines, so only the one in use is imported.
COMMANDS = {
    "status": "list a running server's models and failures, or show where one model spends its time",
    "infer": "send files or text to a model, or score a table or a folder of images",
    "chat": "talk to a language model",
    "bench": "measure a model's throughput and latency",
    "compare": "send the same files to two versions, models or servers, and show how they differ",
    "tune": "find the fastest settings for a model",
    "check": "say what a config or a repository will serve, and what it will not",
    "devices": "list this machine's devices",
    "inspect": "show a model's ports, and how it would be served",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name or a label may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if arguments and arguments[0] in COMMANDS:
            # A command reports for itself what the server would log.
            logging.getLogger("corkage").addHandler(logging.NullHandler())
            return int(import_module(f"corkage.cli.{arguments[0]}").run(arguments[1:]))
        return int(import_module("corkage.cli.server_command").run(arguments, COMMANDS))
    except CorkageError as error:
        print(f"corkage: {error}", file=sys.stderr)
        return os.EX_USAGE if isinstance(error, UsageError) else 1
    except corkage_client.Error as error:
        print(f"corkage: {one_line(error)}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # Its reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
