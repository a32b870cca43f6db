import ast
from collections import defaultdict

from harness.server import ROOT


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for file in (*ROOT.glob("server/**/*.py"), *ROOT.glob("client/corkage_client/**/*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(file.relative_to(ROOT).as_posix())
    # Every handler's class has this name.
    del places["OvmsPythonModel"]
    # Users know this name on both sides: a handler raises the server's, and its caller catches the client's.
    shared = {"InvalidRequest": ["server/corkage/errors.py", "client/corkage_client/_errors.py"]}
    assert {name: files for name, files in places.items() if len(files) > 1} == shared
