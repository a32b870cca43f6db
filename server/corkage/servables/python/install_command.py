"""The command that installs packages for an interpreter."""

import shlex


def install_command(python: str, *arguments: str, has_pip: bool) -> str:
    # uv leaves pip out of the environments that it makes.
    pip = [python, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "-p", python]
    return shlex.join([*pip, *arguments])
