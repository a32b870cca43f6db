"""The ways to say that a model generates: OVMS's graphs and flags, a bare folder, and the hub."""

import json
import shutil
import sys

import openai
import openvino_genai
import pytest

from corkage.lifecycle.pulling.model_types import VISION_TYPES
from corkage.tasks.language.recipe import TOOL_TEMPLATE, read_language_recipe
from harness.generative import (
    CLOCK,
    answers_of_transformers,
    asking,
    chat,
    client_of,
    content,
    language,
    model_processes,
    refusal,
    reply,
    serving,
    tiny,
)
from harness.mock_hub import mock_hub
from harness.server import Server, run_corkage

EXPECTED = answers_of_transformers()["Which wine is red?"]["text"]
GRAPH = """
input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node: {
  name: "writer"
  calculator: "HttpLLMCalculator"
  input_stream: "LOOPBACK:loopback"
  input_stream: "HTTP_REQUEST_PAYLOAD:input"
  input_side_packet: "LLM_NODE_RESOURCES:llm"
  output_stream: "LOOPBACK:loopback"
  output_stream: "HTTP_RESPONSE_PAYLOAD:output"
  input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
  node_options: { [type.googleapis.com / mediapipe.LLMCalculatorOptions]: { %s } }
}
"""


def with_graph(folder, options):
    folder.mkdir(exist_ok=True)
    (folder / "graph.pbtxt").write_text(GRAPH % options)
    return {"base_path": folder}


def test_a_graph_of_ovms_declares_a_language_model(unpolled, tmp_path):
    tiny("language", tmp_path / "weights")
    options = """models_path: "../weights", device: "CPU", plugin_config: '{"KV_CACHE_PRECISION": "u8"}',
        max_num_seqs: 3, enable_prefix_caching: true, cache_size: 0, tool_parser: "llama3",
        pipeline_type: LM_CB, chat_template_mode: JINJA"""
    assert unpolled.serve(m=with_graph(tmp_path / "m", options)).status_code == 201
    runtime = unpolled.server.runtime("m")
    assert (runtime["slots"], runtime["task"]["tool_parser"], runtime["warnings"]) == (3, "llama3", [])
    assert runtime["properties"]["KV_CACHE_PRECISION"] == "u8"
    assert chat(unpolled.server, "m").status_code == 200


def without(folder, name):
    (tiny("language", folder) / name).unlink()
    return language(base_path=folder)


def with_json(folder, name, keys):
    (tiny("language", folder) / name).write_text(json.dumps(keys))
    return language(base_path=folder)


def cut_short(path, source):
    path.write_bytes(source.read_bytes()[:-5000])
    return {"base_path": path}


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (lambda at: with_graph(at, 'models_path: "." draft_models_path: "small"'), "speculative decoding"),
        (
            lambda at: with_graph(at, 'models_path: "." cache_eviction_config { start_size: 32 }'),
            "cache_eviction_config",
        ),
        (lambda at: with_graph(at, 'models_path: "." tool_parser: "phi4"'), "tool_parser: 'phi4' should be 'hermes3'"),
        (lambda at: language(reasoning_parser="gemma4"), "'gemma4' should be 'qwen3'"),
        (lambda at: language(max_length=10**6), "only 16384 positions"),
        (lambda at: language(max_resolution="8x8"), "applies to the task image_generation"),
        (lambda at: language(nireq=2), "nireq does not apply"),
        (lambda at: language(plugin_config={"prompt_lookup": True}), "PROMPT_LOOKUP is not a property"),
        (lambda at: without(at, "openvino_detokenizer.xml"), "needs openvino_detokenizer.xml"),
        (lambda at: with_json(at, "generation_config.json", {"num_beams": 4}), "has 'num_beams': 4"),
        (lambda at: with_json(at, "config.json", {"vocab_size": 262}), "how long its context is; set max_length"),
        (lambda at: cut_short(at.with_suffix(".gguf"), tiny("language.gguf")), "not a whole GGUF file"),
        (lambda at: {"base_path": tiny("language.gguf"), "task": "embeddings"}, "needs OpenVINO IR or ONNX"),
        (lambda at: {"base_path": tiny("whisper"), "task": "text_generation"}, "no model with an encoder"),
    ],
)
def test_what_cannot_be_served_says_why_and_leaves_no_process(unpolled, tmp_path, entry, reason):
    unpolled.serve()
    assert reason in unpolled.serve(broken=entry(tmp_path / "m")).text
    assert model_processes(unpolled.server) == []


@pytest.mark.parametrize(
    ("template", "reason"),
    [(None, "no chat template"), ("{% for %}", "cannot be read"), ("{{ messages.__class__.__mro__ }}", "unsafe")],
)
def test_without_a_usable_template_a_model_serves_only_completions(unpolled, tmp_path, template, reason):
    entry = without(tmp_path / "m", "chat_template.jinja")
    if template:
        (tmp_path / "m/chat_template.jinja").write_text(template)
    unpolled.serve(m=entry)
    assert reason in refusal(chat(unpolled.server, "m"))["message"]
    assert client_of(unpolled.server).completions.create(model="m", prompt="Red", max_tokens=2).usage.total_tokens == 5


def test_the_models_files_give_the_template_and_the_sampling(unpolled, tmp_path):
    template = (tiny("language") / "chat_template.jinja").read_text()
    entry, folder = without(tmp_path / "m", "chat_template.jinja"), tmp_path / "m"
    config = json.loads((folder / "tokenizer_config.json").read_text())
    named = [{"name": "default", "template": template.replace("<|im_end|>", "{{ eos_token }}")}]
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": named}))
    sampling = {"eos_token_id": 257, "do_sample": True, "top_k": 1, "max_length": 20, "max_new_tokens": 5}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    unpolled.serve(m=entry)
    assert content(unpolled.server, "m", temperature=None, max_tokens=24) == EXPECTED


def test_a_model_may_ask_to_be_greedy_and_to_stop_at_strings(unpolled, tmp_path):
    stop = next(character for character in EXPECTED[4:] if character.isascii() and character not in EXPECTED[:4])
    keys = {"do_sample": False, "temperature": 5.0, "stop_strings": [stop, "<|im_start|>"]}
    unpolled.serve(m=with_json(tmp_path / "m", "generation_config.json", keys))
    assert content(unpolled.server, "m", temperature=None, max_tokens=24) == EXPECTED.partition(stop)[0]
    assert read_language_recipe(tmp_path / "m").stop_ids == {258}


def test_the_defaults_of_transformers_for_drafts_change_nothing(unpolled, tmp_path):
    keys = {"num_assistant_tokens": 20, "assistant_confidence_threshold": 0.4}
    unpolled.serve(m=with_json(tmp_path / "m", "generation_config.json", keys))
    assert content(unpolled.server, "m", max_tokens=24) == EXPECTED


def test_a_template_for_tools_is_fetched_watched_and_used(unpolled, tmp_path):
    def prompt_tokens(server, **fields):
        return reply(server, "m", max_tokens=1, **fields)["usage"]["prompt_tokens"]

    with mock_hub(tmp_path / "hub") as hub:
        (tiny("language", hub.root / "org/m") / TOOL_TEMPLATE).parent.mkdir()
        (hub.root / "org/m" / TOOL_TEMPLATE).write_text("{{ tools[0].function.name }}: {{ messages[0].content }}")
        run_corkage("--pull", "--source_model=org/m", "--model_repository_path", tmp_path, env=hub.environment)
    entry = {"base_path": tmp_path / "org/m", "tool_parser": "hermes3"}
    unpolled.serve(m=entry)
    assert prompt_tokens(unpolled.server, tools=[CLOCK]) == len("clock: Which wine is red?")
    assert prompt_tokens(unpolled.server) == len(answers_of_transformers()["Which wine is red?"]["prompt"])
    (tmp_path / "org/m" / TOOL_TEMPLATE).write_text("{{ tools[0].function.name }}{{ messages[0].content }}")
    unpolled.serve(m=entry)
    assert prompt_tokens(unpolled.server, tools=[CLOCK]) == len("clockWhich wine is red?")


def test_the_library_knows_each_vision_model_that_a_pull_lets_through(tmp_path):
    config = json.loads((path := tiny("vision", tmp_path / "m") / "config.json").read_text())

    def is_known(model_type):
        path.write_text(json.dumps(config | {"model_type": model_type}))
        with pytest.raises(RuntimeError) as failure:
            openvino_genai.ContinuousBatchingPipeline(path.parent, openvino_genai.SchedulerConfig(), "NO_DEVICE")
        return "VLM model type" not in str(failure.value)

    assert tuple(filter(is_known, (*VISION_TYPES, "idefics3"))) == VISION_TYPES


def test_a_bare_folder_only_generates_so_that_api_key_guards_all_of_it():
    with Server("--model_name=m", "--model_path", tiny("language"), env={"API_KEY": "right"}) as server:
        request = {"model": "m", "messages": asking(), "max_tokens": 24, "temperature": 0}
        assert client_of(server, key="right").chat.completions.create(**request).choices[0].message.content == EXPECTED
        assert server.get("/v2/models/m")["inputs"] == []
        ids = {"name": "input_ids", "datatype": "INT64", "shape": [1, 1], "data": [0]}
        assert server.http.post("/v2/models/m/infer", json={"inputs": [ids]}).status_code == 403


def test_without_the_extra_the_message_has_the_command():
    hiding = "import sys; sys.modules['openvino_genai'] = None; from corkage.cli.main import main; sys.exit(main())"
    with pytest.raises(AssertionError, match=r'needs the extra genai: pip install ".\[genai\]"'):
        Server("--model_name=m", "--model_path", tiny("whisper"), command=[sys.executable, "-c", hiding])


def test_a_wrong_key_is_a_401(tmp_path):
    with serving(tmp_path, {"m": language()}, env={"API_KEY": "right"}) as server:
        request = {"model": "m", "messages": asking(), "max_tokens": 1}
        with pytest.raises(openai.AuthenticationError):
            client_of(server, key="wrong").chat.completions.create(**request)
        assert client_of(server, key="right").chat.completions.create(**request).usage.completion_tokens == 1
        assert server.http.post("/v3/audio/transcriptions").status_code == 401


@pytest.mark.slow
def test_pulled_models_of_every_kind_are_served_from_their_graphs(tmp_path):
    with mock_hub(tmp_path / "hub") as hub:
        for name in ("language", "whisper", "speech", "diffusion", "vision"):
            (tiny(name, hub.root / "org" / name) / "README.md").write_text("Not needed.")
        (hub.root / "org/gguf/Q8_0").mkdir(parents=True)
        for name in ("m-f16.gguf", "Q8_0/m.gguf"):
            shutil.copy(tiny("language.gguf"), hub.root / "org/gguf" / name)
        flags = {
            "language": ["--max_num_seqs=5", "--kv_cache_precision=f16", "--enable_prefix_caching", "false"],
            "gguf": ["--gguf_filename=Q8_0/m.gguf", "--task=text_generation"],
            "whisper": ["--num_streams=1"],
            "speech": ["--model_type=speecht5"],
            "diffusion": ["--resolution", "16x16 32x16", "--guidance_scale=2.5", "--max_num_inference_steps=3"],
            "vision": [],
        }
        for name, own in flags.items():
            source = "--source_model", f"org/{name}", "--model_repository_path", tmp_path / "models"
            pulled = run_corkage("--pull", *source, *own, env=hub.environment)
            assert pulled.returncode == 0, pulled.stderr
        assert not {"README.md", "m-f16.gguf"} & {*hub.downloads}
    with Server("--model_repository_path", tmp_path / "models") as server:
        runtimes = {name: server.runtime(f"org/{name}") for name in flags}
        assert [each.id for each in client_of(server).models.list()] == sorted(f"org/{name}" for name in flags)
        assert (runtimes["language"]["slots"], runtimes["language"]["properties"]["KV_CACHE_PRECISION"]) == (5, "f16")
        assert runtimes["vision"]["task"]["takes_images"]
        assert runtimes["diffusion"]["task"]["default_num_inference_steps"] == 3
        wrong_size = server.http.post(
            "/v1/images/generations", json={"model": "org/diffusion", "prompt": "a", "size": "32x32"}
        )
        assert "16x16 or 32x16" in refusal(wrong_size)["message"]
        assert chat(server, "org/gguf").status_code == 200


def test_models_are_served_straight_from_the_hub(tmp_path):
    with mock_hub(tmp_path / "hub") as hub:
        for name in ("language", "diffusion"):
            tiny(name, hub.root / "org" / name)
        models = {"m": language(base_path="hf://org/language"), "painter": {"base_path": "hf://org/diffusion"}}
        with serving(tmp_path, models, env=hub.environment) as server:
            assert content(server, "m", max_tokens=24) == EXPECTED
            assert server.runtime("painter")["task"]["name"] == "image_generation"
