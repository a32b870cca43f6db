"""`--source_model` against a mock hub. A script stands in for optimum-cli, and the real one has tests of its own."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import onnx
import psutil
import pytest

from corkage.storage.interface import StorageError
from corkage.storage.local import LocalStorage
from harness.mock_hub import COMMIT, mock_hub
from harness.server import CORKAGE, Server, run_corkage, wait_until, write_config
from harness.text_models import TextModel, assert_close, embed, rerank, sentence, write_json

TEXTS = [sentence(length) for length in (2, 11, 5)]
SENTENCE_FILES = {
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
}
TEXT_FILES = {"config.json", "tokenizer.json", *SENTENCE_FILES}
WRITTEN = {"graph.pbtxt", ".pulled.json"}
CONVERTER = """#!{python}
import json, os, shutil, signal, sys
source, output = sys.argv[sys.argv.index("--model") + 1], sys.argv[-1]
with open("{notes}.draft", "w") as notes:
    json.dump({{"arguments": sys.argv[1:], "given": sorted(os.listdir(source)), "pid": os.getpid()}}, notes)
os.rename("{notes}.draft", "{notes}")
shutil.copytree("{result}", output, dirs_exist_ok=True)
open(output + "/tokenizer.json", "w").write("rewritten")
{ending}
"""


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "hub") as running:
        yield running


@pytest.fixture
def target(tmp_path):
    return tmp_path / "models/org/repo"


def flags_for(target):
    return ["--source_model", "org/repo", "--model_repository_path", target.parents[1]]


def pull(hub, target, *flags, **environment):
    return run_corkage("--pull", *flags_for(target), *flags, env=hub.environment | environment)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def offer(hub, *others, **options):
    model = TextModel(hub.root / "org/repo", **options).with_modules()
    for name in others:
        (model.folder / name).parent.mkdir(exist_ok=True)
        (model.folder / name).write_text(name)
    return model


def offer_pytorch(hub, tmp_path, *others, ending=""):
    """Gives the model, the converter's PATH, and the file in which the converter notes how it was called."""
    model = offer(hub, "model.safetensors", *others, file="openvino_model.xml")
    (result := tmp_path / "converted").mkdir()
    for path in model.folder.glob("openvino_model.*"):
        path.rename(result / path.name)
    (program := tmp_path / "bin/optimum-cli").parent.mkdir()
    notes = tmp_path / "notes.json"
    program.write_text(CONVERTER.format(python=sys.executable, notes=notes, result=result, ending=ending))
    program.chmod(0o755)
    return model, str(program.parent), notes


@pytest.mark.parametrize(
    ("file", "weights"),
    [("onnx/model.onnx", []), ("openvino_model.xml", ["openvino_model.bin"]), ("openvino/m.xml", ["openvino/m.bin"])],
)
def test_only_what_is_needed_is_fetched(hub, target, file, weights):
    unneeded = "README.md", "model.safetensors", "onnx/model_int8.onnx", "model.py", "graph.pbtxt", "tf_model.h5"
    offer(hub, *unneeded, file=file)
    hub.extra_names += ["../2_Pooling/config.json", "/3_Pooling/config.json"]
    result = pull(hub, target, HF_TOKEN="hf_secret", PATH="")
    assert (result.returncode, result.stdout) == (0, f"{target}\n"), result.stderr
    assert sorted(hub.downloads) == sorted({file, *weights, *TEXT_FILES})
    assert files_in(target.parents[1]) == {f"org/repo/{name}" for name in (*hub.downloads, *WRITTEN)}
    assert (f"Fetching '{file}'" in result.stderr, hub.authorizations) == (True, {"Bearer hf_secret"})


def test_it_is_served_and_then_served_without_the_hub(hub, target):
    model = offer(hub, file="onnx/model.onnx")
    path = model.folder / "onnx/model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.raw", size_threshold=500)
    with Server(*flags_for(target), "--truncate", env=hub.environment) as server:
        assert_close(embed(server, "org/repo", sentence(50)), model.means([sentence(50)], limit=32))
    hub.authorizations.clear()
    with Server(*flags_for(target), "--model_name", "m", "--task", "embeddings", env=hub.environment) as server:
        assert_close(embed(server, "m", TEXTS), model.means(TEXTS))
        assert server.runtime("m")["task"]["truncate"] is True
    assert not hub.authorizations


def test_a_config_names_models_on_the_hub_as_the_flag_does(hub, tmp_path):
    model, ranker = offer(hub), TextModel(hub.root / "org/ranker", ranks=True)
    entries = {
        "cutting": {"source_model": "org/repo", "truncate": True},
        "whole": {"source_model": "org/repo"},
        "late": {"source_model": "org/late"},
        "clashing": {"source_model": "org/repo", "weight_format": "int8"},
        "both": {"source_model": "org/repo", "base_path": "."},
    }
    config = write_config(tmp_path / "config.json", entries)
    flags = (
        "--config_path",
        config,
        "--model_repository_path",
        tmp_path / "models",
        "--file_system_poll_wait_seconds",
        0.05,
    )
    with Server(*flags, env=hub.environment) as server:
        assert_close(embed(server, "whole", TEXTS), model.means(TEXTS))
        assert [server.runtime(name)["task"]["truncate"] for name in ("cutting", "whole")] == [True, False]
        assert hub.downloads.count("model.onnx") == 1
        assert "Cannot fetch org/late" in server.failure("late")
        assert "both need the same weight_format" in server.failure("clashing")
        assert "cannot be combined with base_path" in server.failure("both")
        # One that the hub could not give is tried again, and one that is added is fetched while the others serve.
        offer(hub).folder.rename(hub.root / "org/late")
        added = run_corkage(
            "--add_to_config", "--config_path", config, "--model_name", "r", "--source_model", "org/ranker"
        )
        assert added.returncode == 0, added.stderr
        wait_until(lambda: server.states("late") == server.states("r") == {1: "AVAILABLE"})
        assert_close(rerank(server, "r", "a", TEXTS), ranker.scores("a", TEXTS))
    assert "truncate" not in (tmp_path / "models/org/repo/graph.pbtxt").read_text()


def test_the_cache_keeps_no_flags(hub, tmp_path):
    offer(hub)
    with Server("--source_model", "org/repo", "--cache_dir", tmp_path, "--truncate", env=hub.environment) as server:
        assert server.runtime("org/repo")["task"]["truncate"] is True
    assert "truncate" not in (tmp_path / "models/org/repo/graph.pbtxt").read_text()


def test_a_task_straight_from_hf_needs_no_trust_but_stays_in_its_folder(hub, tmp_path):
    model, graph = offer(hub, file="onnx/model.onnx"), hub.root / "org/repo/graph.pbtxt"
    assert run_corkage("--configure", "--model_path", model.folder, "--normalize", "false").returncode == 0
    TextModel(hub.root / "org/plain", file="onnx/model.onnx").with_modules()
    (hub.root / "org/sly").mkdir()
    (hub.root / "org/sly/graph.pbtxt").write_text(graph.read_text().replace('"./"', json.dumps(str(model.folder))))
    entries = {name: {"base_path": f"hf://org/{name}"} for name in ("repo", "plain", "sly")}
    with Server("--config_path", write_config(tmp_path / "config.json", entries), env=hub.environment) as server:
        assert_close(embed(server, "repo", "a")[0], model.run("a").mean(axis=0))
        assert_close(embed(server, "plain", TEXTS), model.means(TEXTS))
        assert "leads out of the remote folder" in server.failure("sly")


def test_a_folder_is_replaced_only_on_request_and_only_by_a_whole_one(hub, target):
    offer(hub)
    assert pull(hub, target, "--pooling", "LAST").returncode == 0
    first, second = (target / "model.onnx").read_bytes(), (offer(hub, seed=1).folder / "model.onnx").read_bytes()
    assert "--overwrite_models" in pull(hub, target, "--truncate").stderr
    hub.failing.add("model.onnx")
    assert pull(hub, target, "--overwrite_models").returncode == 1
    assert (target / "model.onnx").read_bytes() == first
    hub.failing.clear()
    assert pull(hub, target, "--overwrite_models").returncode == 0
    assert ((target / "model.onnx").read_bytes(), list(target.parent.iterdir())) == (second, [target])
    assert "truncate: true pooling: LAST" in " ".join((target / "graph.pbtxt").read_text().split())


def contents_of(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


def test_a_damaged_download_replaces_nothing(hub, target):
    offer(hub)
    assert pull(hub, target).returncode == 0
    before = contents_of(target.parent)
    for name in ("model.onnx", "tokenizer.json"):
        hub.damaged = {name}
        result = pull(hub, target, "--overwrite_models")
        assert (result.returncode, f"{name} arrived damaged" in result.stderr) == (1, True), result.stderr
        assert contents_of(target.parent) == before


@pytest.mark.parametrize("has_record", [True, False])
def test_an_overwrite_keeps_the_user_s_files_and_lets_no_old_one_hide_the_new_model(hub, target, tmp_path, has_record):
    shutil.rmtree(offer(hub, file="openvino_model.xml").folder / "1_Pooling")
    assert pull(hub, target, "--pooling", "CLS").returncode == 0
    (target / "graph.pbtxt").unlink()
    if not has_record:
        (target / ".pulled.json").unlink()
    write_json(target / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    write_json(target / "sentence_bert_config.json", {"max_seq_length": 5})
    (target / "notes.txt").touch(0o600)
    (target / "data").symlink_to(tmp_path / "elsewhere")
    (target / "mine.onnx").write_text("made from the old weights")
    edited = (target / "sentence_bert_config.json").read_bytes()
    shutil.rmtree(hub.root / "org/repo")
    model = offer(hub, file="onnx/model.onnx", seed=1)
    shutil.rmtree(model.folder / "1_Pooling")

    with Server(*flags_for(target), "--overwrite_models", env=hub.environment) as server:
        assert_close(embed(server, "org/repo", TEXTS), model.means(TEXTS))
        assert f"are now in {target}/.replaced/1: " in server.log
    assert ((target / "notes.txt").stat().st_mode & 0o777, (target / "data").is_symlink()) == (0o600, True)
    aside = contents_of(target / ".replaced/1")
    unknown = set() if has_record else {"openvino_model.xml", "openvino_model.bin"}
    assert (set(aside), aside["sentence_bert_config.json"]) == (
        {"mine.onnx", "sentence_bert_config.json", *unknown},
        edited,
    )


def test_a_pull_that_was_killed_between_its_renames_has_lost_nothing(hub, target):
    offer(hub)
    write_json(target.with_name(".repo.pulling") / "replaced/mine.json", {})
    assert pull(hub, target, "--overwrite_models").returncode == 0
    assert {"mine.json", "model.onnx"} <= files_in(target)


@pytest.mark.slow
def test_a_killed_pull_leaves_no_model_and_two_pulls_fetch_once(hub, target):
    offer(hub)
    hub.stalling.add("model.onnx")

    def start():
        command = [*CORKAGE, "--pull", *flags_for(target)]
        return subprocess.Popen(command, env=hub.environment, stderr=subprocess.PIPE, text=True)

    with start() as killed:
        wait_until(lambda: "model.onnx" in hub.downloads)
        killed.kill()
    assert run_corkage("--list_models", "--model_repository_path", target.parents[1]).stdout == ""
    hub.downloads.clear()
    with start() as first:
        wait_until(lambda: "model.onnx" in hub.downloads)
        with start() as second:
            assert any("Waiting for another process" in line for line in second.stderr)
            hub.resume.set()
            assert (first.wait(60), second.wait(60)) == (0, 0)
    assert (hub.downloads.count("model.onnx"), list(target.parent.iterdir())) == (1, [target])


def test_pytorch_weights_are_converted_without_their_code(hub, target, tmp_path):
    model, path, notes = offer_pytorch(hub, tmp_path, "pytorch_model.bin", "vocab.txt", "custom.py")
    flags = ["--weight-format", "int4", "--extra_quantization_params", "--sym --group-size 128"]
    with Server(*flags_for(target), *flags, env=hub.environment | {"PATH": path}) as server:
        assert_close(embed(server, "org/repo", TEXTS), model.means(TEXTS))
    assert "--task feature-extraction --weight-format int4 --sym --group-size 128 /" in " ".join(
        json.loads(notes.read_text())["arguments"]
    )
    assert set(hub.downloads) == {"model.safetensors", "vocab.txt", *TEXT_FILES}
    assert files_in(target) == {"openvino_model.xml", "openvino_model.bin", *WRITTEN, *TEXT_FILES}


def test_a_model_s_own_code_needs_trust(hub, target, tmp_path):
    model, path, notes = offer_pytorch(hub, tmp_path, "custom.py")
    write_json(model.folder / "config.json", {"auto_map": {"AutoModel": "custom.Model"}})
    assert "add --trust_remote_code" in pull(hub, target, PATH=path).stderr
    assert (notes.exists(), set(hub.downloads)) == (False, TEXT_FILES)
    assert pull(hub, target, "--trust_remote_code", PATH=path).returncode == 0
    called = json.loads(notes.read_text())
    assert ("--trust-remote-code" in called["arguments"], "custom.py" in called["given"]) == (True, True)


def test_a_converter_that_is_missing_or_fails(hub, target, tmp_path):
    model, path, _ = offer_pytorch(hub, tmp_path, ending="sys.exit('No such architecture')")
    model.with_modules(after=["Dense"])
    assert "the module 'Dense'" in pull(hub, target, PATH=path).stderr
    model.with_modules()
    assert "pipx install optimum-intel" in pull(hub, target, PATH="").stderr
    assert "model.safetensors" not in hub.downloads
    result = pull(hub, target, PATH=path)
    assert (result.returncode, result.stderr.endswith("exit code 1:\n  No such architecture\n")) == (1, True)
    assert list(target.parent.iterdir()) == []


@pytest.mark.parametrize("mode", ["--pull", "--rest_bind_address=127.0.0.1"])
def test_stopping_ends_the_converter_and_leaves_nothing(hub, target, tmp_path, mode):
    _, path, notes = offer_pytorch(hub, tmp_path, ending="signal.pause()")
    # A script's background jobs ignore SIGINT, so stopping must not depend on that signal.
    command = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh", *CORKAGE, mode, *flags_for(target), "--rest_port=0"]
    with subprocess.Popen(command, env=hub.environment | {"PATH": path}) as process:
        try:
            wait_until(notes.exists)
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == (143 if mode == "--pull" else 0)
        finally:
            process.kill()
    assert not psutil.pid_exists(json.loads(notes.read_text())["pid"])
    assert list(target.parent.iterdir()) == []


def test_gguf_files_are_fetched_by_name(hub, target):
    parts = {"q8-00001-of-00002.gguf", "q8-00002-of-00002.gguf"}
    (folder := hub.root / "org/repo").mkdir(parents=True)
    for name in (*parts, "q4.gguf"):
        (folder / name).write_text(name)
    assert "q4.gguf, q8-00001" in pull(hub, target).stderr
    assert "and not GGUF" in pull(hub, target, "--gguf_filename", "q4.gguf", "--task", "embeddings").stderr
    assert pull(hub, target, "--gguf_filename", min(parts)).returncode == 0
    assert (set(hub.downloads), files_in(target)) == (parts, {*parts, *WRITTEN})
    assert f'models_path: "./{min(parts)}"' in (target / "graph.pbtxt").read_text()


def test_gguf_files_in_folders_are_offered(hub, target):
    parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    for name in (f"{folder}/{part}" for folder in ("Q8_0", "Q4_0") for part in parts):
        (hub.root / "org/repo" / name).parent.mkdir(parents=True, exist_ok=True)
        (hub.root / "org/repo" / name).write_text(name)
    assert f": Q4_0/{parts[0]}, Q8_0/{parts[0]}\n" in pull(hub, target).stderr
    for _ in range(2):
        assert pull(hub, target, "--gguf_filename", f"Q8_0/{parts[0]}").returncode == 0
    assert sorted(files_in(target) - WRITTEN) == hub.downloads == [f"Q8_0/{part}" for part in parts]
    assert f'models_path: "./Q8_0/{parts[0]}"' in (target / "graph.pbtxt").read_text()
    assert "--overwrite_models" in pull(hub, target, "--gguf_filename", f"Q4_0/{parts[0]}").stderr


def test_shards_are_those_that_the_index_names(hub, target, tmp_path):
    shards = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
    model, path, notes = offer_pytorch(hub, tmp_path, *shards, "model-of-another.safetensors")
    index = (model.folder / "model.safetensors").rename(model.folder / "model.safetensors.index.json")
    write_json(index, {"weight_map": {"a": shards[0], "b": "../../secret"}})
    assert "'../../secret', which is not among" in pull(hub, target, PATH=path).stderr
    write_json(index, {"weight_map": {"a": shards[0], "b": shards[1], "c": shards[1]}})
    assert pull(hub, target, PATH=path).returncode == 0
    assert [name for name in json.loads(notes.read_text())["given"] if name.endswith(".safetensors")] == shards


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "no model with an encoder"),
        ({"model_type": "idefics3", "vision_config": {"patch_size": 16}}, "only these vision models"),
    ],
)
def test_a_model_that_could_not_serve_is_refused_before_its_weights_are_fetched(hub, target, tmp_path, config, reason):
    model, path, _ = offer_pytorch(hub, tmp_path)
    (model.folder / "modules.json").unlink()
    write_json(model.folder / "config.json", config | {"architectures": ["AnyForConditionalGeneration"]})
    said = pull(hub, target, PATH=path).stderr
    assert (repr(config["model_type"]) in said, reason in said, "model.safetensors" in hub.downloads) == (
        True,
        True,
        False,
    )


def test_a_revision_has_a_folder_of_its_own(hub, target):
    offer(hub)
    result = pull(hub, target, "--source_model", "org/repo@refs/pr/1")
    assert (result.stdout, hub.revisions) == (f"{target}@refs%2Fpr%2F1\n", ["refs/pr/1"]), result.stderr


def test_offline_a_model_comes_from_the_hub_s_cache(hub, target):
    model, offline = offer(hub), {"HF_HUB_OFFLINE": "1"}
    assert "org/repo is not in the cache" in pull(hub, target, **offline).stderr
    cache = hub.root / ".home/hub"
    for name in files_in(model.folder):
        file = huggingface_hub.hf_hub_download("org/repo", name, revision=COMMIT, cache_dir=cache, endpoint=hub.url)
    write_json(cache / f"models--org--repo/trees/{COMMIT}.json", tree_of(model.folder))
    (cache / "models--org--repo/refs").mkdir(exist_ok=True)
    (cache / "models--org--repo/refs/main").write_text(COMMIT)
    hub.authorizations.clear()
    with Server(*flags_for(target), env=hub.environment | offline) as server:
        assert_close(embed(server, "org/repo", TEXTS), model.means(TEXTS))
    (Path(file.removesuffix(name)) / "sentence_bert_config.json").unlink()
    assert "lacks sentence_bert_config.json" in pull(hub, target, "--overwrite_models", **offline).stderr
    assert not hub.authorizations


def tree_of(folder):
    """The listing that the hub's library keeps of a snapshot."""
    return {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in files_in(folder)}}


def test_a_repository_of_models_for_tensors_is_not_said_to_hold_none(hub, target):
    (hub.root / "org/repo/en").mkdir(parents=True)
    (hub.root / "org/repo/en/voice.onnx").touch()
    assert "--model_path hf://org/repo/en/voice.onnx" in pull(hub, target).stderr


def test_an_unfinished_download_is_not_offered_for_a_missing_path(tmp_path):
    (tmp_path / ".all-MiniLM-L6-v2.pulling").mkdir()
    with pytest.raises(StorageError, match=r"does not exist$"):
        LocalStorage(str(tmp_path / "all-MiniLM-L6-v2")).list_root(force=True)


@pytest.mark.parametrize(
    ("flags", "code", "complaint"),
    [
        (["--source_model", "org/nothing"], 1, "Cannot fetch org/nothing"),
        (["--source_model", "org/repo@..%2Fup"], 64, "a branch, a tag or a commit"),
        (["--source_model", "../up"], 64, "such as org/repo"),
        (["--source_model", "org/repo", "--model_path", "."], 64, "cannot be combined with --model_path"),
        (["--source_model", "org/repo", "--task", "speech2text"], 1, "no OpenVINO IR or PyTorch weights"),
        (["--source_model", "org/repo", "--model_repository_path", "/dev/null"], 1, "cannot write /dev/null/org/repo"),
        (["--overwrite_models"], 64, "needs source_model"),
    ],
)
def test_mistakes(hub, tmp_path, flags, code, complaint):
    offer(hub)
    serving = ["--rest_port=0", "--rest_bind_address=127.0.0.1", "--cache_dir", tmp_path]
    result = run_corkage(*flags, *serving, env=hub.environment)
    assert (result.returncode, complaint in result.stderr, "Traceback" in result.stderr) == (code, True, False), result
    assert "model.onnx" not in hub.downloads
