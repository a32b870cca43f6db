"""What the console says while things go wrong."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from harness import live_checks, models
from harness.calls import grpc_raw
from harness.console import go, listed, part, run_snippets, send, start
from harness.handlers import handler
from harness.live_checks import SECRET, normalised_dense, usual_rows, wrong_at_the_secret
from harness.server import ROOT, Server, wait_until, write_config
from harness.traffic import ZEROS, Traffic

pytestmark = pytest.mark.usefixtures("browser")
TWO_STEPS = "yield {'step': ['first']}\nmeet('here', 'go')\nyield {'step': ['second']}"


def chart(page, title):
    return page.locator("figure", has_text=title)


def test_a_corrupt_version_and_a_broken_config(page, polled, tmp_path):
    models.adder(tmp_path / "1/model.onnx")
    polled.serve(m={"base_path": tmp_path})
    expect(listed(go(page, polled.server, "m"), "m")).to_have_text("mready")
    (tmp_path / "2").mkdir()
    (tmp_path / "2/model.onnx").write_text("corrupt")
    expect(listed(page, "m")).to_have_text("mwarning")
    expect(page.locator("nav summary")).to_have_text("1 model, 1 with a warning")
    expect(page.locator("#page .failure")).to_contain_text("Version 2: ")
    expect(part(page, "Versions").get_by_role("row", name="2 failed")).to_be_visible()
    expect(send(page)).to_contain_text("Version 1 answered")

    sound = polled.config.read_text()
    polled.config.write_text(sound.replace("\n ]", ",\n ]"))
    for model in ("m", None):
        expect(go(page, polled.server, model).locator("#read-error")).to_contain_text(re.compile(r"config.json:\d+"))
    expect(part(page, "Failing")).to_contain_text("m warningVersion 2: ")
    polled.config.write_text(sound)
    expect(page.locator("#read-error")).to_be_hidden()


@pytest.mark.parametrize("fault", ["corrupt", "missing"])
def test_a_failed_model_that_is_removed_goes(page, polled, tmp_path, fault):
    (tmp_path / "corrupt.onnx").write_text("corrupt")
    server, sound = polled.server, {"sound": {"base_path": ROOT / "examples/iris.onnx"}}
    polled.serve(**{fault: {"base_path": tmp_path / f"{fault}.onnx"}}, **sound)
    expect(listed(go(page, server, fault), fault)).to_have_text(f"{fault}failed")
    expect(chart(go(page, server), "Failures per second").locator(".peak")).to_have_text(re.compile(": 0$"))
    assert server.http.post(f"/v2/models/{fault}/infer", json={"x": [1]}).status_code == 404
    expect(part(page, "Busy").locator("tr + tr")).to_have_text([re.compile(f"^{fault}01")])
    go(page, server, fault)
    polled.configure(**sound)
    expect(page.locator("#models a")).to_have_text(["soundready"])
    expect(page.locator("h2")).to_have_text("No such model")
    wait_until(lambda: fault not in server.get("/v1/config"))
    assert fault not in [row["name"] for row in server.http.post("/v2/repository/index").json()]
    for path in (f"/v1/models/{fault}", f"/v2/models/{fault}"):
        assert "name is not found" in server.http.get(path).json()["error"]


def test_a_failed_poll_loses_nothing_and_stops_no_stream(page, polled, tmp_path):
    polled.serve(steps={"base_path": handler(tmp_path / "h.py", TWO_STEPS)})
    typed = '{"inputs": [{"name": "mine", "datatype": "BOOL", "shape": [1], "data": [true]}]}'
    start(go(page, polled.server, "steps"), typed)
    expect(page.locator("#answer")).to_contain_text("first")
    for route, fail, words in (
        ("**/overview", lambda call: call.abort(), "The server does not answer"),
        ("**/runtime", lambda call: call.fulfill(status=500), "details of this version cannot be read"),
    ):
        page.route(route, fail)
        expect(page.get_by_text(words)).to_be_visible()
        page.unroute(route)
        expect(page.get_by_text(words)).to_be_hidden()
    (tmp_path / "go").touch()
    expect(page.locator("#ending")).to_contain_text("Version 1 answered")
    expect(page.locator("#answer li")).to_have_text(['{"step": ["first"]}', '{"step": ["second"]}'])
    expect(page.locator("textarea")).to_have_value(typed)


@pytest.mark.slow
def test_a_stopped_server_is_marked_stale_and_a_restart_loses_nothing(page, tmp_path):
    flags = (
        "--config_path",
        write_config(tmp_path / "config.json", {"m": {"base_path": models.adder(tmp_path / "m.onnx")}}),
    )
    rate = chart(page, "Requests per second")
    with Server(*flags) as first:
        expect(send(go(page, first, "m"), "[5, 6, 7, 8]")).to_contain_text("6, 7, 8, 9")
        with Traffic(first, "m", clients=1):
            expect(rate.locator("strong")).to_have_text(re.compile(r"^[1-9][\d,.]+$"))
    expect(page.locator("#stale")).to_contain_text("What you see is stale, from")
    expect(page.locator(".state")).to_have_text(["ready (stale)"] * 2)
    expect(page.locator(".ready")).to_have_count(0)
    expect(page.locator("figure strong")).to_have_text(["\u2013"] * 4)
    expect(rate.locator("polyline")).to_have_count(1)

    with Server(*flags, replaces=first):
        expect(rate.locator("polyline")).to_have_count(2)
        expect(page.locator(".state")).to_have_text(["ready"] * 2)
        expect(page.locator("#stale")).to_be_hidden()
        expect(page.locator("textarea")).to_have_value("[5, 6, 7, 8]")
        expect(page.locator("#answer")).to_contain_text("6, 7, 8, 9")


def test_a_stream_that_a_crash_cuts_off_keeps_its_answers_and_says_so(page, tmp_path):
    with Server("--model_name", "steps", "--model_path", handler(tmp_path / "h.py", TWO_STEPS)) as server:
        start(go(page, server, "steps"))
        expect(page.locator("#answer")).to_contain_text("first")
        server.process.kill()
        expect(page.locator("#ending")).to_contain_text("broke off")
        expect(page.locator("#answer li")).to_have_text(['{"step": ["first"]}'])
        (tmp_path / "go").touch()


def test_the_charts_keep_the_last_minute_while_another_model_is_open(page, polled, tmp_path):
    path = models.adder(tmp_path / "m.onnx")
    polled.serve(called={"base_path": path}, other={"base_path": path})
    go(page, polled.server, "called").locator("textarea").fill("[8, 9]")
    expect(peak := chart(page, "Requests per second").locator(".peak")).to_have_text(re.compile(": 0$"))
    listed(page, "other").click()
    for _ in range(7):
        grpc_raw(polled.server, "called", ZEROS)
    page.get_by_role("link", name="Overview").click()
    expect(part(page, "Busy").locator("tr + tr")).to_have_text([re.compile(r"^called70[\d.]+ ms")])
    part(page, "Busy").get_by_role("link", name="called").click()
    expect(peak).to_have_text(re.compile(r"^Peak in the .*: [\d.]*[1-9]"))
    timed = chart(page, "Mean time in the server")
    expect(timed).to_contain_text(re.compile(r"Peak in .*: [\d.]+ ms.*without the network"))
    expect(page.locator("textarea")).to_have_value("[8, 9]")


@pytest.mark.slow
def test_the_key_form_stays_until_the_key_is_right_and_the_key_can_be_forgotten(page, tmp_path, monkeypatch):
    def enter(key):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Continue").click()

    flags = "--config_path", ROOT / "config.json"
    with Server(*flags, env={"CORKAGE_API_KEY": "first-key"}) as first:
        page.goto(f"http://{first.rest_address}/#model=iris")
        enter("wrong")
        expect(page.locator("main")).to_contain_text("That key was refused")
        enter("first-key")
        expect(send(page, "[7, 3, 6, 2]")).to_contain_text("virginica")

    monkeypatch.setenv("CORKAGE_API_KEY", "second-key")
    with Server(*flags, replaces=first):
        expect(page.locator("main")).to_contain_text("That key was refused")
        for address in ("#", "#model=iris"):
            page.goto(f"http://{first.rest_address}/{address}")
            expect(page.get_by_label("API key")).to_be_visible()
            expect(page.locator("h2")).to_be_hidden()
        enter("second-key")
        expect(page.locator("textarea")).to_have_value("[7, 3, 6, 2]")
        assert all("virginica" in printed for printed in run_snippets(page, tmp_path))
        assert "second-key" not in page.content()

        page.get_by_role("button", name="Forget the key").click()
        expect(page.get_by_label("API key")).to_be_visible()
        expect(page.locator("main")).not_to_contain_text(re.compile("virginica|refused"))
        assert page.evaluate("sessionStorage.length") == 0


def test_a_page_that_cannot_be_drawn_says_so_and_recovers(browser, polled):
    polled.serve(iris={"base_path": ROOT / "examples/iris.onnx"})
    with browser.new_page() as page:
        go(page, polled.server).route("**/overview", lambda call: call.fulfill(json={"models": [{"name": "iris"}]}))
        expect(page.locator("#stale")).to_contain_text("The console has failed")
        page.unroute("**/overview")
        expect(page.locator("#stale")).to_be_hidden()


def test_a_link_to_an_unknown_model(page, polled):
    polled.serve(iris={"base_path": ROOT / "examples/iris.onnx"})
    go(page, polled.server, "iris")
    for name in ("irises", "constructor"):
        expect(go(page, polled.server, name, "No such model").locator("main")).to_contain_text(f"named “{name}”")
        expect(page.get_by_role("button", name="Send")).to_have_count(0)


def test_verification_precision_routing_and_the_shadow(page, polled, tmp_path):
    for version, amount in ((1, 1), (2, 1), (3, [0, 0, 0, 5])):
        models.adder(tmp_path / f"m/{version}/model.onnx", amount)
    routed = {"routing": {"weights": {"1": 75, "2": 25}, "shadow": 3}, "version_labels": {"stable": 1}}
    profiled = {"base_path": models.ir_dense(tmp_path / "dense.xml"), "plugin_config": {"PERF_COUNT": True}}
    polled.serve(routed={"base_path": tmp_path / "m", "verify": "off", **routed}, dense=profiled)
    expect(part(go(page, polled.server), "Not verified")).to_contain_text("Because verify is off:routed")
    expect(part(page, "Not verified").get_by_role("link")).to_have_count(2)

    rows = part(go(page, polled.server, "routed"), "Versions").locator("tr + tr")
    expect(rows).to_have_text(["1availablestable75%", "2available25%", "3availableshadow"])
    expect(page.locator("option:checked")).to_have_text("by weight (75% to 1, 25% to 2)")
    grpc_raw(polled.server, "routed", {"x": np.float32([[9, 0, 0, 0], [1, 0, 0, 0]])})
    # A shadow runs only while nothing else wants the processor.
    wait_until(lambda: polled.server.runtime("routed")["shadow"]["compared"], "the shadow", 150)
    expect(part(page, "Shadow: version 3")).to_contain_text("Same answer0% of 1 answerSame top class50%")

    effect = part(go(page, polled.server, "dense"), "In effect")
    expect(effect).to_contain_text("DeviceCPUPrecisionFP32Verificationunchecked")
    send(page)
    page.get_by_text("The slowest operations").click()
    expect(part(page, "Time per step").get_by_role("row", name="FullyConnected")).to_be_visible()


def test_spot_checks_and_the_chosen_precision(page, tmp_path):
    np.save(tmp_path / "rows.npy", usual_rows(200))
    quick = {"base_path": normalised_dense(tmp_path / "quick.onnx"), "verify_inputs": ["rows.npy"]}
    listed_models = {"m": {"base_path": wrong_at_the_secret(tmp_path / "m.onnx")}}
    config = write_config(tmp_path / "config.json", listed_models | {"quick": quick | {"accuracy": {"cosine": 0.99}}})
    with Server("--config_path", config, env=live_checks.environment(tmp_path)) as server:
        checks = part(go(page, server, "m"), "Spot checks")
        expect(checks).to_contain_text("Nothing has been checked yet.")
        grpc_raw(server, "m", {"x": np.float32([[1, 2]])})
        expect(checks).to_contain_text("1 live answer, against the reference")
        grpc_raw(server, "m", {"x": np.float32([[SECRET, 1], [20, 30]])})
        expect(checks).to_contain_text(re.compile("Different1.*Last finding: .*'y' differs by 50"))
        expect(listed(page, "m")).to_have_text("mwarning")
        ladder = part(go(page, server, "quick"), "Accuracy: cosine 0.99")
        expect(ladder.get_by_role("row", name="static INT8")).to_have_text(re.compile(r"3\.0 . FP320\.99\d*serves"))
