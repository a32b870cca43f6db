"""The Python environment that a handler runs in, and whether it has what the handler needs."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

import corkage_client
from corkage.config.text_files import read_text
from corkage.errors import LoadError, short_repr
from corkage.runtime.process import Program
from corkage.servables.python.install_command import install_command

REQUIREMENTS_FILE = "requirements.txt"
_OLDEST_PYTHON = [3, 11]
_SURVEY_SECONDS = 60
# Any Python has to get as far as telling its version. Of two copies of a package, the first on the path counts.
_SURVEY = """
import json, sys
found = []
if sys.version_info >= (3, 11):
    from importlib.metadata import distributions
    found = [[m["Name"], m["Version"], m.get_all("Requires-Dist", [])] for m in (d.metadata for d in distributions())]
print(json.dumps({"version": sys.version_info[:3], "packages": [each for each in found[::-1] if each[0]]}))
"""


def host_program(python: str) -> Program:
    here = Path(__file__)
    packages = {
        "CORKAGE_PACKAGE": str(here.parents[2] / "__init__.py"),
        "CORKAGE_CLIENT_PACKAGE": corkage_client.__file__,
    }
    return Program([str(here.with_name("launcher.py"))], interpreter(python), packages)


def interpreter(python: str) -> str:
    """The program that the setting `python` means. A link is not followed, since it is what makes the environment."""
    return os.path.join(python, "bin", "python") if os.path.isdir(python) else python or sys.executable


def check_environment(python: str, served_file: Path) -> list[str]:
    """Blocks, and gives warnings. Raises LoadError if no handler could run there."""
    listing = served_file.with_name(REQUIREMENTS_FILE)
    if not python and not listing.is_file():
        return []
    environment = _Environment(interpreter(python))
    if python and not environment.has("numpy"):
        listed = ["-r", str(listing)] if listing.is_file() else []
        raise LoadError(f"python: {python} lacks NumPy; run: {environment.install_command('numpy', *listed)}")
    try:
        lacks = [lack for each in _requirements(listing, set()) for lack in environment.lacks(each)]
    # A marker that makes no sense raises one of the other two.
    except (LoadError, ValueError, KeyError) as error:
        return [f"{REQUIREMENTS_FILE} was not checked: {error}"] if listing.is_file() else []
    command = environment.install_command("-r", str(listing))
    return [f"{REQUIREMENTS_FILE} asks for {', '.join(lacks)}; run: {command}"] if lacks else []


class _Environment:
    """What an interpreter says about itself and its packages."""

    def __init__(self, python: str) -> None:
        self._python, survey = python, _survey(python)
        major, minor, micro = survey["version"]
        if [major, minor] < _OLDEST_PYTHON:
            raise LoadError(f"python: {python} is Python {major}.{minor}, and a handler needs 3.11 or newer")
        self._markers = {"python_version": f"{major}.{minor}", "python_full_version": f"{major}.{minor}.{micro}"}
        self._packages = {canonicalize_name(name): (version, needs) for name, version, needs in survey["packages"]}
        # MLflow asks for itself in every model that it saves, and its slim build runs them as well.
        if slim := self._packages.get(canonicalize_name("mlflow-skinny")):
            self._packages.setdefault(canonicalize_name("mlflow"), slim)

    def has(self, name: str) -> bool:
        return canonicalize_name(name) in self._packages

    def install_command(self, *arguments: str) -> str:
        return install_command(self._python, *arguments, has_pip=self.has("pip"))

    def lacks(self, requirement: Requirement) -> list[str]:
        """What is missing of a requirement, or of the packages that its extras bring."""
        if not self._applies(requirement, ""):
            return []
        if lack := self._lack(requirement):
            return [lack]
        needs = self._packages[canonicalize_name(requirement.name)][1] if requirement.extras else []
        of_extras = [
            need
            for need in filter(None, map(_parsed, needs))
            if not self._applies(need, "") and any(self._applies(need, extra) for extra in requirement.extras)
        ]
        return list(filter(None, map(self._lack, of_extras)))

    def _lack(self, requirement: Requirement) -> str | None:
        wanted = f"{requirement.name}{requirement.specifier}"
        if not self.has(requirement.name):
            return f"{wanted} (not installed)"
        version = self._packages[canonicalize_name(requirement.name)][0]
        try:
            fits = not requirement.specifier or requirement.specifier.contains(version or "", prereleases=True)
        except InvalidVersion:
            fits = False
        return None if fits else f"{wanted} ({version} is installed)"

    def _applies(self, requirement: Requirement, extra: str) -> bool:
        return not requirement.marker or requirement.marker.evaluate(self._markers | {"extra": extra})


def _survey(python: str) -> Any:
    try:
        # The variable keeps the working directory off the path, as it is for the handler.
        variables = os.environ | {"PYTHONSAFEPATH": "1"}
        arguments: Any = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": _SURVEY_SECONDS}
        printed = subprocess.run([python, "-c", _SURVEY], env=variables, check=True, **arguments).stdout
        return json.loads(printed.splitlines()[-1])
    except OSError as error:
        advice = "name a virtual environment, or its bin/python"
        raise LoadError(f"python: cannot run {python}: {error.strerror}; {advice}") from None
    except (subprocess.SubprocessError, ValueError, IndexError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().rpartition("\n")[2]
        raise LoadError(f"python: {python} does not work as a Python interpreter: {short_repr(said)}") from None


def _requirements(path: Path, seen: set[Path]) -> Iterator[Requirement]:
    """Those of a file and of the files that it includes. pip's options, and bare paths and URLs, name no package."""
    seen.add(path.resolve())
    for written in read_text(path).replace("\\\n", "").splitlines():
        line = re.sub(r"(^|\s)#.*", "", written).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            if (other := path.parent / included[1]).resolve() not in seen:
                yield from _requirements(other, seen)
        elif re.match(r"\w", line) and not re.match(r"[^@;\s]*(/|\.whl\b|\.tar\.gz\b)", line):
            if not (requirement := _parsed(re.split(r"\s--", line)[0])):
                raise LoadError(f"{short_repr(line)} in {path.name} is not a requirement")
            yield requirement


def _parsed(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None
