"""`corkage status`, `infer` and `bench`."""

import json
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from harness.example_server import MARKUP, example_server
from harness.server import free_ports, require_curl, run_corkage, wait_until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.fixture(scope="module")
def server(folder):
    with example_server(folder) as running:
        yield running


@pytest.fixture
def corkage(printed_by):
    def run(*arguments, code=0):
        out, err = printed_by(arguments, code)
        return out if code == 0 or (arguments[0] == "status" and out) else err

    return run


def test_status(corkage, url):
    rows = {line.split()[0]: line.split()[1:] for line in corkage("status", url, code=1).splitlines() if line.strip()}
    assert rows["iris"] == ["1", "READY", "onnxruntime", "CPU"]
    assert rows["broken"][1] == "UNAVAILABLE"
    assert MARKUP.split()[0] in rows
    shown = json.loads(corkage("status", url, "--json", code=1))
    assert "a layout has" in next(row["reason"] for row in shown["models"] if row["name"] == "broken")


def test_every_kind_of_file_makes_the_same_request(corkage, url, folder):
    flower = [5.1, 3.5, 1.4, 0.2]
    np.save(folder / "wide.npy", flower)
    np.savez(folder / "named.npz", measurements=np.float32([flower]))
    np.savez(folder / "unnamed.npz", np.float32([flower]))
    entry = {"name": "measurements", "datatype": "FP32", "shape": [1, 4], "data": flower}
    for name, document in {"row": flower, "named": {"measurements": [flower]}, "request": {"inputs": [entry]}}.items():
        (folder / f"{name}.json").write_text(json.dumps(document), "utf-8-sig")
    files = ["wide.npy", "named.npz", "unnamed.npz", "row.json", "named.json", "request.json", "measurements=named.npz"]
    answers = corkage("infer", url, "iris", "--json", *files).splitlines()
    assert (len(answers), len(set(answers)), json.loads(answers[0])["species"]) == (7, 1, ["setosa"])
    assert "'setosa'" in corkage("infer", url, "iris", "row.json")


def test_images_text_streams_and_saving(corkage, url, folder):
    lines = [line.split() for line in corkage("infer", url, "colour", "red.png", "--top", 1).splitlines()]
    assert ["255.000000", "2", "bright", "red"] in lines
    (folder / "note.txt").write_text("żółć\nb\n", "utf-16", newline="\r\n")
    answers = corkage("infer", url, "text", "note.txt", "--text", "x=1", "--json").splitlines()
    assert list(map(json.loads, answers)) == [{"y": ["x=1"]}, {"y": ["żółć\nb"]}]
    (folder / "three.json").write_text("3")
    assert corkage("infer", url, "primes", "three.json", "--json").split("\n")[:-1] == [
        f'{{"prime": [{n}]}}' for n in (2, 3, 5)
    ]
    np.save(folder / "two.npy", np.float32([[5, 7]]))
    corkage("infer", url, "pair", "a=two.npy", "b=two.npy", "--output", "out.npz")
    assert {name: x.tolist() for name, x in np.load(folder / "out.npz").items()} == {
        "difference": [[0, 0]],
        "sum": [[10, 14]],
    }


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        (["infer", "iris"], 64, "give a FILE or --text"),
        (["infer", "irs", "red.png"], 1, "did you mean 'iris'"),
        (["infer", "iris", "absent.npy"], 1, "absent.npy: No such file"),
        (["infer", "iris", "bad.npy"], 1, "bad.npy cannot be read"),
        (["infer", "iris", "bad.json"], 1, "bad.json:1:2: not valid JSON"),
        (["infer", "iris", "red.png"], 1, "Expected: FP32; Actual: BYTES"),
        (["infer", "iris", "measurement=red.png"], 1, "did you mean 'measurements'"),
        (["infer", "pair", "red.png"], 1, "write NAME=FILE"),
        (["infer", "colour", "red.png", "--top", "0"], 64, "invalid positive value"),
        (["bench", "echo"], 1, "give files"),
        (["bench", "iris", "--shape", "(1,5)"], 1, "Expected: (-1,4)"),
        (["bench", "iris", "--shape", "x=(1,-1)"], 64, "--shape takes fixed sizes"),
        (["bench", "iris", "--plot", "a.png"], 64, ".svg"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line(corkage, url, folder, arguments, code, complaint):
    for name in ("bad.npy", "bad.json"):
        (folder / name).write_text("{")
    message = corkage(arguments[0], url, *arguments[1:], code=code)
    assert complaint in message
    assert message.count("\n") == 1, message


def test_a_wrong_url(corkage):
    assert "expected a URL" in corkage("status", "localhost:8000", code=64)
    assert "Cannot connect" in corkage("status", f"http://127.0.0.1:{free_ports(1)[0]}", code=1)


def test_bench_sweeps_and_plots(server, url, folder):
    def answered():
        return server.get("/v2/models/iris/stats")["model_stats"][0]["inference_stats"]["success"]["count"]

    before, flags = (
        answered(),
        ["--concurrency", "1,4", "--seconds", 0.3, "--shape", "2,4", "--plot", folder / "plot.svg"],
    )
    results = json.loads(run_corkage("bench", url, "iris", "--json", *flags).stdout)
    assert [(result["concurrency"], result["failed"]) for result in results] == [(1, 0), (4, 0)]
    assert all(0 < result["p50_ms"] <= result["p95_ms"] <= result["p99_ms"] for result in results)
    assert 0 < sum(result["requests"] for result in results) < answered() - before
    assert len(ElementTree.parse(folder / "plot.svg").findall("{*}circle")) == 6


def test_bench_holds_a_rate_and_knows_when_it_cannot(url, folder):
    flags = ["bench", url, "colour", folder / "red.png", "--seconds", 0.5]
    (result,) = json.loads(run_corkage(*flags, "--rate", 40, "--json").stdout)
    assert (result["rate"], result["requests"], result["failed"]) == (40, 20, 0)
    assert (
        "This client was the bottleneck"
        in run_corkage(*flags[:2], "iris", *flags[-2:], "--rate", 10**7, "--timeout", 5).stdout
    )


def test_start_up_suggests_a_request_that_works(server):
    require_curl()
    wait_until(lambda: "Try: " in server.log)
    command = server.log.partition("Try: ")[2].splitlines()[0]
    assert "Ready with 11 of 12 models" in server.log
    assert json.loads(subprocess.check_output(command, shell=True))["model_name"] == "iris"


@pytest.mark.parametrize("change", [{"data": [None, 2, 3, 4]}, {"name": None}, {"data": ["1", 2, 3, 4]}])
def test_a_request_file_is_refused_in_the_servers_words(corkage, server, url, folder, change):
    request = {"inputs": [{"name": "measurements", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]} | change]}
    (folder / "odd.json").write_text(json.dumps(request))
    refusal = server.http.post("/v2/models/iris/infer", json=request).json()["error"]
    message = corkage("infer", url, "iris", "odd.json", code=1)
    assert refusal in message
    assert message.count("\n") == 1, message
