"""The console in headless Chromium."""

import json
import shutil
import subprocess
import sys
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from harness.calls import grpc_raw
from harness.example_server import MARKUP, example_server
from harness.server import ROOT, Server, require_curl, wait_until

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="module")
def server(browser, folder):
    with example_server(folder) as running:
        yield running


@pytest.fixture
def visit(browser, server):
    """Opens a model's page. A script error, or a request to anywhere else, fails the test."""
    page, origin, trouble = browser.new_page(), f"http://{server.rest_address}", []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: "Content Security" in message.text and trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith((origin, "blob:")) or trouble.append(request.url))

    def open_model(name):
        page.goto(f"{origin}/#{urlencode({'model': name})}")
        expect(page.locator("h2")).to_have_text(name)
        return page

    yield open_model
    page.close()
    assert not trouble


def send(page, text=None):
    if text is not None:
        page.locator("textarea").first.fill(text)
    page.get_by_role("button", name="Send").click()
    return page.locator("#answer")


def run_snippets(page, folder):
    """What the curl command and the Python program print."""
    require_curl()
    curl, python = (page.locator(f"#{name}").text_content() for name in ("curl", "python"))
    return [
        subprocess.check_output(command, cwd=folder, text=True)
        for command in (["sh", "-c", curl], [sys.executable, "-c", python])
    ]


def test_models_ports_devices_and_failures(visit):
    page = visit("colour")
    expect(page.get_by_role("row", name="input x FP32 (-1,4,4,3)")).to_be_visible()
    expect(page.get_by_text("version 1 available · onnxruntime on CPU")).to_be_visible()
    page.get_by_text("3 properties").click()
    expect(page.get_by_role("row", name="EXECUTION_PROVIDER")).to_be_visible()
    page.get_by_role("link", name="broken failed").click()
    expect(page.locator(".failure")).to_contain_text("a layout has the letters")


def test_names_and_messages_stay_text(visit, folder):
    page = visit("broken")
    expect(page.locator(".failure")).to_contain_text("<img src=x")
    expect(send(visit(MARKUP), "[2]")).to_contain_text("-2")
    assert (page.locator("main img, nav img").count(), page.title()) == (0, "Corkage")
    curl, python = run_snippets(page, folder)
    assert json.loads(curl)["model_name"] == MARKUP
    assert "-2." in python


@pytest.mark.parametrize(
    ("model", "typed", "expected"),
    [
        ("iris", "[5.1, 3.5, 1.4, 0.2]", "setosa"),
        ("wide", "[9007199254740994]", "9007199254740995"),
        ("text", "it's\n<b>", "<b>"),
        ("echo", None, "some text"),
        ("primes", "[32]", "31"),
    ],
)
def test_a_request_and_the_same_from_curl_and_python(visit, folder, model, typed, expected):
    page = visit(model)
    answer = send(page, typed)
    expect(answer).to_contain_text("Done after")
    expect(answer).to_contain_text(expected)
    assert all(expected in printed for printed in run_snippets(page, folder))


def test_a_dropped_image(visit, folder):
    page = visit("colour")
    expect(send(page)).to_contain_text("Choose an image")
    script = (
        "bytes => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(bytes)], 'red.png')); return t }"
    )
    transfer = page.evaluate_handle(script, list((folder / "red.png").read_bytes()))
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": transfer})
    expect(send(page).get_by_role("row").first).to_have_text("bright red255.0")
    assert all("255." in printed for printed in run_snippets(page, folder))


def test_mistakes_are_shown_and_a_stream_can_be_stopped(visit):
    expect(send(visit("iris"), "[1, 2")).to_contain_text("measurements is not JSON")
    expect(send(visit("iris"), "[1, 2]")).to_contain_text("Expected: (-1,4); Actual: (1,2)")
    page = visit("primes")
    expect(send(page, "[1000000000000]")).to_contain_text("prime")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#answer")).to_contain_text("Stopped")


def test_a_graph_is_drawn(visit):
    drawing = visit("read_digits").locator(".drawing")
    expect(drawing.locator("g text:first-of-type")).to_have_text(
        ["page", "detect", "crop", "classify", "boxes", "digits"]
    )
    expect(drawing.locator("svg > path")).to_have_count(6)


def test_charts_follow_the_traffic_and_typing_survives_them(visit, server):
    page = visit("pair")
    page.locator("textarea").first.fill("[[8, 9]]")
    latency = page.locator("figure", has_text="Latency").locator("strong")
    expect(latency).to_have_text("\u2013")
    inputs = dict.fromkeys("ab", np.ones((1, 2), "f"))
    wait_until(lambda: grpc_raw(server, "pair", inputs) and latency.text_content().endswith("ms"))
    expect(page.locator("figure", has_text="Requests per second")).not_to_contain_text("peak 0 ")
    expect(page.locator("textarea").first).to_have_value("[[8, 9]]")


@pytest.mark.parametrize("model", ["read_digits", "broken", MARKUP])
def test_a_phone_needs_no_sideways_scrolling(visit, model):
    page = visit(model)
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.locator("table, .failure").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_it_asks_for_the_key_and_never_shows_it(browser, folder, monkeypatch):
    monkeypatch.setenv("CORKAGE_API_KEY", "open-sesame")
    with Server("--config_path", ROOT / "config.json") as server, browser.new_page() as page:
        page.goto(f"http://{server.rest_address}/")
        for key, outcome in (("wrong", "That key was refused"), ("open-sesame", "Try it")):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Continue").click()
            expect(page.locator("main")).to_contain_text(outcome)
        expect(send(page)).to_contain_text("species")
        assert "open-sesame" not in page.content()
        assert all("species" in printed for printed in run_snippets(page, folder))


def test_looking_at_a_model_that_loads_on_demand_does_not_load_it(visit, server):
    page = visit("lazy")
    expect(page.locator("main")).to_contain_text("loads when it is called")
    assert server.runtime("lazy")["loaded"] is False
    grpc_raw(server, "lazy", {"x": np.zeros((1, 4), "f")})
    expect(page.get_by_role("button", name="Send")).to_be_visible()
