"""Finding one's way among 200 models."""

import pytest
from playwright.sync_api import expect

from harness import models
from harness.console import go, listed, part
from harness.server import Server, write_config


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("many")


@pytest.fixture(scope="module")
def server(browser, folder):
    path = models.adder(folder / "m.onnx")
    entries = {f"model-{number}": {"base_path": path, "load": "on_demand"} for number in range(198)}
    entries |= {name: {"base_path": f"{name}.onnx"} for name in ("missing", "zero")}
    with Server("--config_path", write_config(folder / "config.json", entries), "--allow_model_control") as running:
        yield running


def test_failures_are_counted_and_come_first(page, server):
    expect(go(page, server).locator("nav summary")).to_have_text("200 models, 2 failed")
    assert page.locator("#models span:first-child").all_text_contents()[:5] == [
        *("missing", "zero", "model-0", "model-1", "model-2")
    ]
    expect(part(page, "Failing").get_by_role("link")).to_have_text(["missing", "zero"])
    expect(part(page, "Not in memory")).to_contain_text("Loads when it is called: 198 models")


@pytest.mark.parametrize("width", [390, 1280])
def test_a_model_far_down_the_list_opens_in_view(page, server, width):
    page.set_viewport_size({"width": width, "height": 740})
    go(page, server)
    if width == 390:
        expect(page.get_by_role("heading", name="Failing")).to_be_attached()
        page.locator("nav summary").click()
        lefts = page.locator("#models a").evaluate_all("all => all.map(each => each.getBoundingClientRect().left)")
        assert len(set(lefts)) == 1
    listed(page, "model-190").click()
    expect(page.get_by_role("heading", name="model-190")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Load it now")).to_be_attached()
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_filter(page, server):
    field, names = go(page, server).get_by_label("Filter"), page.locator("#models span:first-child")
    for typed, found in ((" 97 MODEL", ["model-97", "model-197"]), ("failed", ["missing", "zero"]), ("(", [])):
        field.fill(typed)
        expect(names).to_have_text(found)
    expect(page.locator("nav")).to_contain_text("No model fits the filter")


def test_the_keyboard_alone(page, server):
    keys = go(page, server).keyboard
    for _ in range(3):
        keys.press("Tab")
    keys.type("model-15")
    keys.press("Enter")
    expect(page.locator("h2")).to_have_text("model-15")
    keys.press("End")
    keys.press("ArrowUp")
    keys.press("Enter")
    expect(page.locator("h2")).to_have_text("model-158")
    expect(listed(page, "model-158")).to_be_focused()
    keys.press("Tab")
    expect(page.get_by_role("combobox", name="Version")).to_be_focused()


def test_the_focus_stays_on_a_model_that_changes_its_state_and_place(page, server, folder):
    listed(go(page, server), "zero").focus()
    server.http.post("/v2/repository/models/zero/unload").raise_for_status()
    try:
        expect(page.locator("#models a").last).to_have_text("zerounloaded")
        expect(listed(page, "zero")).to_be_focused()
        expect(part(page, "Not in memory")).to_contain_text("Unloaded until a client loads it:zero")
        assert "zero" in server.get("/v1/config")
    finally:
        server.http.post("/v2/repository/models/zero/load")
