"""The alert rules and the dashboard, against promtool and against what a real server exposes."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml

from harness import models
from harness.calls import grpc_raw
from harness.control_plane import output_of, require
from harness.generative import language
from harness.handlers import graph, handler, python_node
from harness.server import ROOT, Server, write_config
from harness.traffic import amount

FOLDER = ROOT / "monitoring"
RULES = [rule for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLE_QUERIES = [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
# Prometheus adds these itself.
TARGET_LABELS = {"job", "instance", "namespace"}


@pytest.fixture(scope="module")
def exposed(tmp_path_factory):
    """The labels of each series, by the name of its metric."""
    folder = tmp_path_factory.mktemp("monitored")
    shutil.copy(ROOT / "examples/iris.onnx", folder)
    graph(folder / "echo", "OVMS_PY_TENSOR:x", "OVMS_PY_TENSOR:y", python_node("step", "X:x", "Y:y"))
    handler(folder / "echo/step.py", "return [Tensor('y', inputs[0])]")
    listed = {"echo": {"base_path": "echo"}, "absent": {"base_path": "absent"}}
    listed["iris"] = {"base_path": "iris.onnx", "dynamic_batching": {}}
    for version in (1, 2):
        models.adder(folder / f"shadowed/{version}/model.onnx")
    listed |= {"chat": language(), "shadowed": {"routing": {"shadow": 2}, "load": "on_demand"}}
    with Server("--config_path", write_config(folder / "config.json", listed), "--metrics_enable") as server:
        grpc_raw(server, "iris", {"measurements": np.float32([[5.1, 3.5, 1.4, 0.2]])})
        grpc_raw(server, "echo", {"x": np.float32([1])})
        amount(server, "shadowed")
        text = server.http.get("/metrics").text
    series = {}
    for name, labels in re.findall(r"^(\w+)(\S*) ", text, re.MULTILINE):
        series.setdefault(name, []).append(dict(re.findall(r'(\w+)="(.*?)"', labels)))
    return series


def test_the_rules_pass_their_tests():
    require("promtool")
    output_of("promtool", "test", "rules", FOLDER / "alerts_test.yaml")


def test_every_rule_is_seen_to_fire():
    tests = yaml.safe_load((FOLDER / "alerts_test.yaml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}


def test_prometheus_parses_the_dashboards_queries(tmp_path):
    require("promtool")
    queries = [query.replace("$__rate_interval", "1m") for query in PANEL_QUERIES]
    rules = [{"record": f"query_{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in output_of("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_a_server_exposes_every_metric_and_label_that_a_query_uses(exposed):
    for query in [*(rule["expr"] for rule in RULES), *PANEL_QUERIES, *VARIABLE_QUERIES]:
        grouped = {label for group in re.findall(r"\b(?:by|on) \((.*?)\)", query) for label in group.split(", ")}
        selectors = re.findall(r"\b((?:ovms|corkage|process)_\w+)(\{.*?\})?", query)
        assert selectors, query
        for name, matchers in selectors:
            assert name in exposed, query
            for label in {*grouped, *re.findall(r"(\w+)=", matchers)} - TARGET_LABELS:
                assert any(label in labels for labels in exposed[name]), (label, query)
            for label, choices in re.findall(r'(\w+)=~?"([\w|]+)"', matchers):
                assert set(choices.split("|")) <= {labels.get(label) for labels in exposed[name]}, query
