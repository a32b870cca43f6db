"""Code that a test has each of a server's processes run first, for what no setting reaches."""

import runpy

_VARIABLE = "CORKAGE_TEST_PATCH"


def patched_with(code, folder):
    """The environment for it. In a fork the code runs after the imports, so it has to replace what is used later."""
    (path := folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder), _VARIABLE: str(path)}


def excused_variables(environment):
    return {"PYTHONPATH"} if _VARIABLE in environment else set()


def run_patch(environment):
    if _VARIABLE in environment:
        runpy.run_path(environment[_VARIABLE])
