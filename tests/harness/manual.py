"""The manual's pages, and the blocks of code in them."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from harness.server import ROOT, Server

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.name == "tutorial.md" or page.parent.name == "how-to"]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


class Block(NamedTuple):
    language: str
    text: str
    # The paragraph before it may ask the reader to save it under this name.
    file_name: str | None


def blocks_of(page):
    found = re.findall(r"(?:Save [^`:]*as\s+`([^`]+)`:\n\n)?```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)
    return [Block(language, text, name or None) for name, language, text in found]


def commands_in(text):
    """A command goes on over the lines that are indented."""
    return re.split(r"\n(?=\S)", text.strip())


def copy_examples(folder):
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("node_modules"))
    return folder


def aimed_at(server, text):
    return text.replace("localhost:8000", server.rest_address).replace("localhost:9000", server.grpc_address)


def starts_a_server(command):
    return command == "scripts/serve" or bool(re.match(r"corkage --(model|config|source)_", command))


def started_by(command, folder):
    """The server is on ports of its own, and has loaded every model."""
    program, *flags = shlex.split(command)
    server = Server(*flags, cwd=folder, **({"command": [ROOT / program]} if program != "corkage" else {}))
    if failures := [failure for name in server.get("/v1/config") if (failure := server.failure(name))]:
        server.stop()
        raise AssertionError(failures)
    return server
