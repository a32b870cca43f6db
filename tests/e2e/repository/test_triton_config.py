import numpy as np
import pytest

from harness import models
from harness.calls import flat_json
from harness.server import run_corkage

X = {"x": np.zeros((1, 4), "f")}
ROWS = ("FP32", [None, 4])


def answer(server, name="m"):
    return flat_json(server, name, X)["y"].flat[0]


@pytest.fixture
def versions(tmp_path):
    for version in (1, 2, 3):
        models.adder(tmp_path / f"{version}/model.onnx", version)
        models.adder(tmp_path / f"{version}/other.onnx", 10 * version)
    return tmp_path


def serving(server):
    return sorted(version for version, state in server.states("m").items() if state == "AVAILABLE")


def test_the_version_policy_is_followed_unless_the_models_settings_have_one(unpolled, versions):
    policies = {"specific: { versions: [1] }": [1], "all {}": [1, 2, 3], "latest < num_versions: 2 >": [2, 3]}
    for policy, expected in policies.items():
        (versions / "config.pbtxt").write_text(f"version_policy: {{ {policy} }}")
        assert unpolled.serve(m={"base_path": versions}).status_code == 201
        assert (serving(unpolled.server), answer(unpolled.server)) == (expected, expected[-1])
    unpolled.serve(m={"base_path": versions, "model_version_policy": {"latest": {"num_versions": 1}}})
    assert serving(unpolled.server) == [3]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_the_file_name_is_followed(unpolled, versions, encoding, newline):
    text = '# A comment.\ndefault_model_filename: "other.onnx"\n'
    (versions / "config.pbtxt").write_text(text, encoding, newline=newline)
    unpolled.serve(m={"base_path": versions})
    assert answer(unpolled.server) == 30


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('default_model_filename: "gone.onnx"', "Expected 'gone.onnx', the default_model_filename in config.pbtxt"),
        ("name: 'm'\nversion_policy { all {}", "config.pbtxt:2:"),
        ("max_batch_size: ${size}", "config.pbtxt:1:"),
        ("output { name: 'y' label_filename: '../labels.txt' }", "label file '../labels.txt', which is not in its"),
        ("version_policy { latest { num_versions: two } }", "config.pbtxt:1:"),
        ("version_policy { specific { versions: [-1] } }", "config.pbtxt: specific.versions.0: "),
    ],
)
def test_a_faulty_file_is_named_and_takes_nothing_away(unpolled, versions, text, message):
    unpolled.serve(m={"base_path": versions})
    (versions / "config.pbtxt").write_text(text)
    assert unpolled.server.reload().status_code not in (200, 201)
    assert message in unpolled.server.failure("m")
    assert answer(unpolled.server) == 3


@pytest.mark.parametrize(
    ("text", "expected", "warning"),
    [
        (
            b"instance_group # one\n[ { count: 1 } ] version_policy { specific { versions: [0, 1] } }",
            1,
            "instance_group",
        ),
        (b"max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 100000000 } backend: ''", 3, "backend"),
        (b"default_model_filename: 'deep/er.onnx'", 7, ""),
    ],
)
def test_a_model_serves_whenever_it_is_clear_which_one_is_meant(unpolled, versions, text, expected, warning):
    (versions / "config.pbtxt").write_bytes(text)
    models.adder(versions / "3/deep/er.onnx", 7)
    unpolled.serve(m={"base_path": versions}).raise_for_status()
    # Three rows are more than any batch here, so they wait for no others.
    assert flat_json(unpolled.server, "m", {"x": np.zeros((3, 4), "f")})["y"].flat[0] == expected
    assert warning in unpolled.server.log


def test_a_label_file_that_cannot_be_read_fails_the_load(unpolled, versions):
    (versions / "config.pbtxt").write_text("output { name: 'y' label_filename: 'latin.txt' }")
    (versions / "latin.txt").write_bytes(b"\xf6")
    unpolled.serve(unlabelled={"base_path": versions})
    assert "latin.txt: byte 0" in unpolled.server.failure("unlabelled")


def test_requests_are_not_merged_for_a_model_whose_rows_mix(unpolled, tmp_path):
    models.save_onnx(tmp_path / "1/model.onnx", [("Softmax", "x", "y", {"axis": 0})], {"x": ROWS}, {"y": ROWS})
    (tmp_path / "config.pbtxt").write_text("max_batch_size: 8 dynamic_batching {}")
    unpolled.serve(m={"base_path": tmp_path})
    runtime = unpolled.server.runtime("m")
    assert runtime["dynamic_batching"] is None
    assert "without dynamic_batching, because a row's answer depends" in runtime["warnings"][0]


def test_batching_is_followed_where_the_model_can_take_it(unpolled, tmp_path):
    for name, shape in (("open", (None, 4)), ("fixed", (1, 4))):
        models.adder(tmp_path / name / "1/model.onnx", shape=shape)
        text = "max_batch_size: 8\ndynamic_batching { max_queue_delay_microseconds: 100 }"
        (tmp_path / name / "config.pbtxt").write_text(text)
    own = {"base_path": tmp_path / "open", "dynamic_batching": {"max_batch_size": 2}}
    unpolled.serve(open={"base_path": tmp_path / "open"}, fixed={"base_path": tmp_path / "fixed"}, own=own)
    runtime = unpolled.server.runtime
    assert runtime("open")["dynamic_batching"] == {"max_batch_size": 8, "max_queue_delay_microseconds": 100}
    assert runtime("own")["dynamic_batching"]["max_batch_size"] == 2
    assert (runtime("fixed")["dynamic_batching"], answer(unpolled.server, "fixed")) == (None, 1)
    assert "dynamic_batching in config.pbtxt has no effect" in runtime("fixed")["warnings"][0]


def test_each_output_has_its_own_labels(unpolled, tmp_path):
    nodes = [("Identity", "x", "a"), ("Neg", "x", "b")]
    models.save_onnx(tmp_path / "1/model.onnx", nodes, {"x": ROWS}, {"a": ROWS, "b": ROWS})
    (tmp_path / "config.pbtxt").write_text(
        'output [{ name: "a", label_filename: "a.txt" }, { name: "b" label_filename: "lists/b.txt" }]'
    )
    (tmp_path / "lists").mkdir()
    (tmp_path / "a.txt").write_text("ant\nbee\ncat\ndog\n")
    (tmp_path / "lists/b.txt").write_text("one\ntwo\nthree\nfour\n")
    unpolled.serve(m={"base_path": tmp_path})

    def best():
        body = {
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}],
            "outputs": [{"name": name, "parameters": {"classification": 1}} for name in "ab"],
        }
        outputs = unpolled.server.http.post("/v2/models/m/infer", json=body).json()["outputs"]
        return [output["data"][0].rpartition(":")[2] for output in outputs]

    assert best() == ["dog", "one"]
    (tmp_path / "lists/b.txt").write_text("first\n")
    assert (unpolled.server.reload().status_code, best()) == (201, ["dog", "first"])


def test_what_has_no_effect_is_named_once(unpolled, versions):
    (versions / "config.pbtxt").write_text(
        """
        name: "named"  platform: "onnxruntime_onnx"
        input [ { name: "x" data_type: TYPE_FP32 dims: [ 4 ] reshape: { shape: [ 1, 4 ] } } ]
        output [ { name: "y" data_type: TYPE_FP32 dims: [ 4 ] } ]
        instance_group [ { count: 2 kind: KIND_GPU }, { count: 1 } ]
        dynamic_batching { preferred_batch_size: [ 4, 8 ] }
        parameters { key: "a" value: { string_value: "{" } }
        version_polcy { all {} }
        """
    )
    unpolled.serve(named={"base_path": versions})
    assert (unpolled.server.reload().status_code, answer(unpolled.server, "named")) == (200, 3)
    keys = "platform, input.reshape, instance_group, dynamic_batching.preferred_batch_size, parameters, version_polcy"
    warning = f"these keys of config.pbtxt have no effect: {keys}\n"
    assert unpolled.server.log.count(f"'named': {warning}") == 1
    assert warning in run_corkage("check", unpolled.config).stdout
