import subprocess
import sys

import pytest

from corkage.cli.flags import with_usual_ports
from corkage.cli.main import main
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from harness import models
from harness.server import ROOT, Server, free_ports, run_corkage
from harness.traffic import amount

MODEL = ["--model_name", "m", "--model_path", "m.onnx"]
LOOPBACK = ["--rest_bind_address", "127.0.0.1", "--grpc_bind_address", "127.0.0.1"]


def test_no_arguments_give_help_with_every_setting(capsys):
    assert main([]) == 0
    text = capsys.readouterr().out
    keys = {*ModelSettings.model_fields, *ServerSettings.model_fields} - {"name", "base_path"}
    assert all(f"--{key}" in text for key in keys)


@pytest.mark.parametrize(
    ("given", "ports"),
    [
        ({}, (9000, 8000)),
        ({"port": "9001"}, (9001, None)),
        ({"rest_port": "8001"}, (None, 8001)),
        ({"port": "0", "rest_port": "8001"}, (None, 8001)),
        ({"rest_port": "0"}, (None, 0)),
        ({"port": "0", "rest_port": "0"}, (0, 0)),
    ],
)
def test_a_port_is_off_beside_one_that_is_given_and_picked_otherwise(given, ports):
    settings = ServerSettings.model_validate(with_usual_ports(given))
    assert (settings.port, settings.rest_port) == ports


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--model_nme", "m"], "unknown flag --model_nme (did you mean '--model_name'?)"),
        (["--model_name", "m"], "needs both --model_name and --model_path"),
        (["--port", "9000"], "nothing to serve"),
        (["--config_path", "c.json", "--layout", "NHWC"], "--layout cannot be combined with --config_path"),
        ([*MODEL, "--port", "http"], "--port: 'http' should be a valid integer"),
        ([*MODEL, "--port", "80", "--rest_port", "80"], "must differ"),
        ([*MODEL, "--shape", "1,3"], "--shape: '1,3': expected auto, or sizes in brackets"),
        ([*MODEL, "--plugin_config", "{NUM_STREAMS: 1}"], "is not valid JSON"),
        ([*MODEL, "--model_version_policy", "{}"], "expected exactly one of"),
        ([*MODEL, "--batch_size", "auto", "--dynamic_batching", "{}"], "use -1 instead"),
        ([*MODEL, "--stateful"], "--stateful: stateful sequences are not supported"),
        ([*MODEL, "--task=text-generation"], "did you mean 'text_generation'"),
        ([*MODEL, "--draft_source_model", "org/small"], "speculative decoding is not supported"),
        ([*MODEL, "--nireq"], "expected one argument"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_64(capsys, arguments, complaint):
    assert main(arguments) == 64
    message = capsys.readouterr().err
    assert complaint in message
    assert message.count("\n") == 1


@pytest.mark.real_start
def test_dashes_negative_values_and_ovmss_own_tuning(tmp_path):
    flags = [
        "--model-name=m",
        "--model-path",
        models.adder(tmp_path / "m.onnx"),
        "--batch-size",
        "-1",
        "--mean",
        "-1e1",
    ]
    flags += ["--exif_rotation=false", "--grpc_workers", 2, "--rest_workers", 8, "--log_path", tmp_path / "log"]
    with Server(*flags, "--log_level", "warning") as server:
        assert amount(server, "m") == 11
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert "WARNING Ignoring --grpc_workers, --rest_workers" in line


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (MODEL, "m.onnx does not exist"),
        (["--model_name", "m", "--model_path", ROOT / "LICENSE"], "LICENSE is not a model that can be served"),
        (["--config_path", "absent.json"], "absent.json: No such file"),
        (["--config_path", ROOT / "LICENSE"], "not valid JSON"),
    ],
)
def test_what_cannot_be_served_at_all_ends_the_server(flags, complaint):
    result = run_corkage(*flags, *LOOPBACK, "--rest_port", *free_ports(1))
    assert result.returncode == 1
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr


def test_a_port_in_use_is_named():
    with Server("--config_path", ROOT / "config.json") as first:
        for flag, port in (("--port", first.grpc_port), ("--rest_port", first.rest_port)):
            second = run_corkage("--config_path", ROOT / "config.json", *LOOPBACK, flag, port)
            assert second.returncode == 1
            assert (
                second.stderr == f"corkage: cannot listen on 127.0.0.1 port {port} ({flag}): Address already in use\n"
            )


def test_openvino_is_never_imported_with_its_telemetry_on():
    probe = (
        "import os, sys; del os.environ['OPENVINO_TELEMETRY_OPTOUT']\n"
        "def guard(event, args):\n"
        "    if event == 'import' and args[0] == 'openvino' and 'OPENVINO_TELEMETRY_OPTOUT' not in os.environ:\n"
        "        os._exit(3)\n"
        "sys.addaudithook(guard)\n"
        "import corkage.cli.main, corkage.cli.serve; sys.exit('openvino' not in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", probe]).returncode == 0
