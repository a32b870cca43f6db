"""config.json as people really write it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corkage.config.config_file import read_config
from corkage.config.json_files import JsonFile
from corkage.config.model_settings import ModelSettings
from corkage.errors import ConfigError
from harness.configs import AS_STRINGS, CLEAN, document


def read(folder, content):
    (folder / "config.json").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_config(JsonFile(folder / "config.json")).require_valid()


@pytest.mark.parametrize(
    "content",
    [
        document(CLEAN).encode("utf-8-sig"),
        document(CLEAN).encode("utf-16"),
        document(CLEAN).replace("\n", "\r\n").replace("  ", "\t"),
        document(AS_STRINGS),
        document(CLEAN | {"layout": None, "target_device": "", "backend": "AUTO"}),
        document(CLEAN, CLEAN | {"nireq": 9}),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF and tabs", "all as strings", "null and empty", "listed twice"],
)
def test_other_spellings_mean_the_same(tmp_path, content):
    assert read(tmp_path, content).entries == read(tmp_path, document(CLEAN)).entries


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "config.json:1:1: not valid JSON: Expecting value (the file ends early)"),
        ('{\n// models\n"model_config_list": []}', "config.json:2:1: not valid JSON"),
        ('{"model_config_list": [] /* none */}', "JSON has no comments"),
        ('{"model_config_list": [],}', "no comma after the last item"),
        ("{\u201cmodel_config_list\u201d: []}", "straight double quotes"),
        ('{"a": "C:\\models"}', "write a backslash as"),
        ('{"a": True}', "true, false and null"),
        ('{\u00a0"a": 1}', "invisible character"),
        (document(CLEAN).encode("cp1252"), "save the file as UTF-8"),
        ('{"model_config_list": [], "model_config_list": [1]}', "given twice"),
        ("[]", "expected an object"),
        ("{}", "model_config_list: this key is required"),
        ('{"model_config_list": [{"name": "m"}]}', 'go inside {"config"'),
        ('{"model_config_list": [], "custom_loader_config_list": [{}]}', "custom loaders are not supported"),
        (
            document({"name": "m", "stateful": True}),
            "config.json:6: model_config_list[0].config.stateful: stateful seq",
        ),
        (document({"name": "m", "nireq": float("nan")}), "nan should be a finite number"),
        (document({"model_name": "m"}), "did you mean 'name'"),
        (document({"name": "../m"}), "cannot name a model"),
        (document({"name": "m", "nireq": -1}), "nireq: -1 should be greater than or equal to 0"),
        (document({"name": "m", "dynamic_batching": {"max_batch": 2}}), "did you mean 'max_batch_size'"),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) else "",
)
def test_a_broken_file_gets_its_cause_and_place(tmp_path, content, complaint):
    with pytest.raises(ConfigError) as raised:
        read(tmp_path, content)
    assert complaint in str(raised.value)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('(1,-:) auto{}NHWC.[]"', max_size=8),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["", "x", "all", "NUM_STREAMS"]), inner)
    ),
)


@given(st.dictionaries(st.sampled_from(list(ModelSettings.model_fields)), VALUES, max_size=3))
def test_any_value_is_taken_or_explained(tmp_path_factory, settings):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(document({"name": "m"} | settings))
    config = read_config(JsonFile(path))
    assert config.problems or list(config.entries) == [settings.get("name", "m")]


def test_each_of_many_faulty_entries_is_given_its_own_line(tmp_path):
    entries = ",\n".join(json.dumps({"config": {"name": f"m{n}", "shape": "wrong"}}) for n in range(1000))
    (path := tmp_path / "config.json").write_text(f'{{"model_config_list": [\n{entries}]}}')
    errors = [entry.error for entry in read_config(JsonFile(path)).entries.values()]
    assert [int(error.split(":")[1]) for error in errors] == list(range(2, 1002))
