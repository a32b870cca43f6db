"""Each flag, key, route and metric of OVMS is on the migration page, and does there what the page says."""

import re

import cv2
import numpy as np
import pytest

from corkage.cli.main import main
from corkage.config.config_file import ConfigDocument
from corkage.config.model_settings import ModelSettings
from corkage.telemetry.metric_names import METRICS
from harness import models
from harness.calls import flat_json
from harness.generative import asking, language, tiny
from harness.handlers import graph, model_node
from harness.pipelines import node, pipeline
from harness.server import ROOT, Server, run_corkage, write_config
from harness.text_models import TextModel
from harness.traffic import amount

FLAGS = """port rest_port grpc_bind_address rest_bind_address grpc_workers grpc_max_threads grpc_memory_quota
grpc_channel_arguments rest_workers log_level log_path trace_path file_system_poll_wait_seconds
custom_node_resources_cleaner_interval_seconds cache_dir cpu_extension metrics_enable metrics_list allowed_origins
allowed_methods allowed_headers allow_credentials api_key_file allowed_local_media_path allowed_media_domains
verbose_response config_path help version list_models add_to_config remove_from_config model_repository_path pull
configure task model_name model_path batch_size shape layout mean scale color_format precision model_version_policy
nireq target_device plugin_config stateful idle_sequence_cleanup low_latency_transformation max_sequence_number
sequence_cleaner_poll_wait_minutes source_model overwrite_models weight_format extra_quantization_params gguf_filename
source_loras pooling normalize truncate max_allowed_chunks num_streams max_num_seqs max_num_batched_tokens cache_size
enable_prefix_caching dynamic_split_fuse pipeline_type draft_source_model tool_parser reasoning_parser
enable_tool_guided_generation cache_interval_multiplier max_prompt_len kv_cache_precision model_distribution_policy
model_type vocoder resolution default_resolution max_resolution num_images_per_prompt max_num_images_per_prompt
default_num_inference_steps max_num_inference_steps guidance_scale"""
ROWS = [
    (name, verdict)
    for names, verdict in re.findall(
        r"(?m)^\| (`.*?) \| (Works|Ignored|Refused)\b", (ROOT / "docs/reference/ovms-and-triton.md").read_text()
    )
    for name in re.findall("`(.*?)`", names)
]


def rows(pattern):
    found = [row for row in ROWS if re.fullmatch(pattern, row[0])]
    assert found
    return found


def test_no_flag_is_left_out():
    assert {name[2:] for name, _ in rows(r"--\w+")} == set(FLAGS.split())


def test_flags(capsys, tmp_path):
    offered = run_corkage("--help").stdout
    ignored = [name for name, verdict in rows(r"--\w+") if verdict == "Ignored"]
    for name, verdict in rows(r"--\w+"):
        assert bool(re.search(rf"(?m)^  (-h, )?{name}\b", offered)) == (verdict == "Works"), name
        if verdict == "Refused":
            assert main([name]) == 64, name
            assert capsys.readouterr().err.startswith(f"corkage: {name}: "), name
    with Server("--config_path", ROOT / "config.json", *(f"{name}=2" for name in ignored)) as server:
        assert [name for name in ignored if name not in server.log] == []


@pytest.mark.parametrize(("name", "verdict"), rows(r'"\w+"'))
def test_keys(name, verdict):
    key, sections = name.strip('"'), (ModelSettings, ConfigDocument)
    assert any(key in section.model_fields for section in sections) == (verdict == "Works")
    assert any("not supported" in section.refusal(key) for section in sections) == (verdict == "Refused")


def test_each_key_that_works_has_its_effect(tmp_path):
    planar, pixel = models.ir_copy(tmp_path / "planar.xml", [1, 3, 1, 1]), np.float32([[[[2, 4, 6]]]])
    for version in (1, 2):
        models.adder(tmp_path / f"versions/{version}/m.onnx", version)
    folder = graph(tmp_path / "graph", "x", "y", model_node("node", "brought", "x:x", "y:y"))
    (folder / "graph.pbtxt").rename(folder / "other.pbtxt")
    write_config(folder / "own.json", {"brought": {"base_path": tmp_path / "versions/2/m.onnx"}})
    interleaved = {"layout": "NHWC:NCHW"}
    entries = {
        "plain": {},
        "nireq": {"nireq": 3},
        "device": {"target_device": "GPU.99"},
        "plugin": {"plugin_config": {"PERFORMANCE_HINT_NUM_REQUESTS": 5}},
        "uncached": {"allow_cache": False, "base_path": models.ir_copy(tmp_path / "uncached.xml", [7])},
        "batch": {"batch_size": 5},
        "shape": {"shape": "(2,3,4,5)"},
        "layout": interleaved,
        "mean": interleaved | {"mean": 1},
        "scale": interleaved | {"scale": 2},
        "colour": interleaved | {"color_format": "RGB:BGR"},
        "precision": {"precision": "UINT8:FP32"},
        "versions": {"base_path": "versions", "model_version_policy": {"specific": {"versions": [1]}}},
    }
    lists = {
        "mediapipe_config_list": [{"name": "graph", "graph_path": "other.pbtxt", "subconfig": "own.json"}],
        "pipeline_config_list": [pipeline("chain", node("a", "versions", x="request.x"), y="a.y")],
        "custom_node_library_config_list": [{"name": "unused", "base_path": "absent.so"}],
        "monitoring": {"metrics": {"enable": True, "metrics_list": ["ovms_infer_req_queue_size"]}},
    }
    config = write_config(tmp_path / "config.json", {k: {"base_path": planar} | v for k, v in entries.items()}, **lists)
    with Server("--config_path", config, "--cache_dir", tmp_path / "cache") as server:

        def port(name):
            return server.get(f"/v2/models/{name}")["inputs"][0]

        def answer(name):
            return flat_json(server, name, {"x": pixel})["y"].ravel().tolist()

        def cached_after_a_change_of(name):
            before = set((tmp_path / "cache").rglob("*.blob"))
            entries[name]["batch_size"] = 9
            write_config(config, {k: {"base_path": planar} | v for k, v in entries.items()}, **lists)
            server.reload()
            assert port(name)["shape"][0] == 9
            return bool(set((tmp_path / "cache").rglob("*.blob")) - before)

        works = {
            "model_config_list name base_path": port("plain")["shape"] == [1, 3, 1, 1],
            "mediapipe_config_list graph_path subconfig": amount(server, "graph") == 2,
            "pipeline_config_list": amount(server, "chain") == 1,
            "custom_node_library_config_list": not server.failure("chain"),
            "monitoring": server.http.get("/metrics").status_code == 200,
            "model_version_policy": server.states("versions") == {1: "AVAILABLE"},
            "nireq": server.metric("ovms_infer_req_queue_size", name="nireq") == 3,
            "target_device": "GPU.99" in server.failure("device"),
            "plugin_config": int(server.runtime("plugin")["properties"]["PERFORMANCE_HINT_NUM_REQUESTS"]) == 5,
            "batch_size": port("batch")["shape"] == [5, 3, 1, 1],
            "shape": port("shape")["shape"] == [2, 3, 4, 5],
            "layout": port("layout")["shape"] == [1, 1, 1, 3],
            "mean": answer("mean") == [1, 3, 5],
            "scale": answer("scale") == [1, 2, 3],
            "color_format": answer("colour") == [6, 4, 2],
            "precision": port("precision")["datatype"] == "UINT8",
            "allow_cache": cached_after_a_change_of("plain") and not cached_after_a_change_of("uncached"),
        }
    shown = {f'"{key}"' for keys, has_effect in works.items() if has_effect for key in keys.split()}
    assert shown == {name for name, verdict in rows(r'"\w+"') if verdict == "Works"}


def test_metrics():
    assert {name for name, verdict in rows(r"ovms_\w+") if verdict == "Works"} == {n for n in METRICS if "ovms_" in n}


def test_routes(tmp_path):
    x = [[0, 1, 2, 3]]
    bodies = {
        "/v2/models/m/infer": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": x}]},
        "/v1/models/m:predict": {"instances": x},
        "/v3/embeddings": {"model": "e", "input": "a"},
        "/v3/rerank": {"model": "r", "query": "a", "documents": ["b"]},
        "/v3/tokenize": {"model": "e", "text": "a"},
        "/v3/chat/completions": {"model": "language", "messages": asking(), "max_tokens": 1},
        "/v3/completions": {"model": "language", "prompt": "a", "max_tokens": 1},
        "/v3/responses": {"model": "language", "input": "a", "max_output_tokens": 1},
        "/v3/audio/speech": {"model": "speech", "input": "a"},
        "/v3/images/generations": {"model": "diffusion", "prompt": "a", "num_inference_steps": 2},
    }
    recording = {"model": (None, "whisper"), "file": (ROOT / "tests/data/spoken_sentence.ogg").read_bytes()}
    picture = cv2.imencode(".png", np.zeros((16, 16), np.uint8))[1].tobytes()
    forms = {
        **dict.fromkeys(("/v3/audio/transcriptions", "/v3/audio/translations"), recording),
        "/v3/images/edits": {"model": (None, "diffusion"), "prompt": (None, "a"), "image": picture},
    }
    entries = {name: {"base_path": TextModel(tmp_path / name, ranks=name == "r").folder} for name in "er"}
    entries["e"]["pooling"] = "MEAN"
    entries |= {name: {"base_path": tiny(name)} for name in ("whisper", "speech", "diffusion")} | {
        "language": language()
    }
    config = write_config(tmp_path / "config.json", entries | {"m": {"base_path": models.adder(tmp_path / "m.onnx")}})
    with Server("--config_path", config, "--metrics_enable") as server:
        for name, verdict in rows("(GET|POST) /.*"):
            method, path = name.replace("<name>", "m").split()
            reply = server.http.request(method, path, json=bodies.get(path), files=forms.get(path))
            if verdict == "Works":
                assert reply.status_code == 200, (name, reply.text)
            else:
                assert reply.status_code > 400, (name, reply.text)
                assert "not supported" in reply.text, name
