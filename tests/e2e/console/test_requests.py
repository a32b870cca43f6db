"""Sending a request from the console, and reading its answer."""

import json
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import sklearn.datasets
from playwright.sync_api import expect

from harness import hub, models
from harness.console import copied, drop, go, mistake, part, run_snippets, saved, send, snippet, start
from harness.example_server import MARKUP, example_server
from harness.handlers import graph, handler, model_node
from harness.server import ROOT

ECHO = "return inputs"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="module")
def server(browser, folder):
    with example_server(folder) as running:
        yield running


def serve(page, site, name, path, **settings):
    assert site.serve(**{name: {"base_path": path, **settings}}).is_success
    return go(page, site.server, name)


def test_names_and_messages_stay_text(page, server, folder):
    expect(go(page, server).locator(".failure")).to_contain_text("<img src=x")
    expect(go(page, server, "broken").locator(".failure")).to_contain_text("<img src=x")
    expect(send(go(page, server, MARKUP), "[2]")).to_contain_text("-2")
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
        ("primes", "[11]", "31"),
    ],
)
def test_a_request_and_the_same_from_curl_and_python(page, server, folder, model, typed, expected):
    answer = send(go(page, server, model), typed)
    expect(answer).to_contain_text("Version 1 answered in")
    expect(answer).to_contain_text(expected)
    assert all(expected in printed for printed in run_snippets(page, folder))


def test_every_prefilled_request_succeeds(page, server):
    for model in ("iris", "primes", "digit", "pair", "text", "wide"):
        expect(send(go(page, server, model))).to_contain_text("Version 1 answered in")


def test_a_version_or_a_label_is_chosen_and_the_answer_names_it(page, unpolled, tmp_path):
    for version in (1, 2, 3):
        models.adder(tmp_path / f"{version}/model.onnx", 10 * version)
    serve(page, unpolled, "m", tmp_path, model_version_policy={"all": {}}, version_labels={"stable": 2})
    choice = page.get_by_role("combobox", name="Version")
    expect(choice.locator("option")).to_have_text(["default (3)", "stable (2)", "1", "2", "3"])
    page.locator("textarea").fill("[0, 0, 0, 5]")
    for chosen, version in (("", 3), ("1", 1), ("stable", 2)):
        choice.select_option(value=chosen)
        expect(part(page, "In effect")).to_contain_text(f"Version{version}")
        expect(send(page)).to_contain_text(f"Version {version} answered")
        expect(page.locator("#answer pre")).to_contain_text(f"{version}0, {version}5")
    assert all("25." in printed for printed in run_snippets(page, tmp_path))

    unpolled.serve(m={"base_path": tmp_path, "version_labels": {"next": 3}})
    expect(choice.locator("option:checked")).to_have_text("stable (not served)")
    expect(send(page)).to_contain_text("has no label 'stable'")


def test_dropped_images_with_labels(page, server, folder):
    expect(mistake(go(page, server, "colour"))).to_contain_text("Choose an image")
    awkward = shutil.copy(folder / "red.png", folder / 'a "red"; it\'s, $(id).png')
    drop(page, awkward, folder / "red.png")
    expect(send(page).get_by_role("row", name="bright red 255")).to_have_count(2)
    assert all("255." in printed for printed in run_snippets(page, folder))


def test_the_digits_example_reads_its_sample_picture(page, server):
    drop(go(page, server, "read_digits"), ROOT / "examples/digits/page.png")
    send(page)
    assert json.loads(copied(page, "Copy digits.json")) == [[2], [0], [2], [6]]


@pytest.mark.slow
def test_two_photographs_on_resnet_with_no_labels(page, unpolled, tmp_path):
    scaling = {"layout": "NHWC:NCHW", "mean": "[103.53,116.28,123.675]", "scale": "58", "verify": "off"}
    serve(page, unpolled, "resnet", hub.resnet50(tmp_path / "resnet.onnx"), **scaling)
    photographs = [Path(sklearn.datasets.__file__).parent / f"images/{name}.jpg" for name in ("china", "flower")]
    drop(page, *photographs)
    files = [("image", (path.name, path.read_bytes())) for path in photographs]
    best = unpolled.server.http.post("/v2/models/resnet/infer?top_k=5", files=files).json()["classes"]
    names = send(page).locator("th[scope=row]")
    expect(names).to_have_text([f"class {each['index']}" for row in best for each in row])
    assert np.shape(json.loads(saved(page, "logits.json"))) == (2, 1000)


def test_a_long_output_keeps_its_rows_and_can_be_seen_copied_and_saved(page, unpolled, tmp_path):
    scores = np.random.default_rng(0).normal(size=(3, 1000)).astype("f")
    serve(page, unpolled, "long", models.identity(tmp_path / "m.onnx"))
    answer = send(page, json.dumps(scores.tolist()))
    best = np.argsort(-scores)[:, :5]
    expect(answer.locator("th[scope=row]")).to_have_text([f"class {index}" for index in best.flat])
    expect(answer).to_contain_text("the first 2,000 of 3,000 values")
    answer.get_by_role("button", name="Show all").click()
    lines = [line.partition(" ") for line in answer.locator("pre").text_content().splitlines()]
    assert [place for place, *_ in lines] == ["[0]", "[1]", "[2]"]
    seen = [json.loads(f"[{values}]") for *_, values in lines]
    for values in (seen, json.loads(copied(page, "Copy y.json")), json.loads(saved(page, "y.json"))):
        np.testing.assert_array_equal(np.float32(values), scores)


def test_every_datatype_comes_back_exactly(page, server):
    integers = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
    arrays = {each.name.upper(): np.array([np.iinfo(each).min, np.iinfo(each).max], each) for each in integers}
    for name, kind in (("FP16", np.float16), ("BF16", ml_dtypes.bfloat16), ("FP32", np.float32), ("FP64", np.float64)):
        limits = ml_dtypes.finfo(kind)
        arrays[name] = np.array([0.1, -0.0, limits.max, limits.smallest_subnormal, -np.inf, np.nan], kind)
    arrays |= {"BOOL": np.array([True, False]), "BYTES": np.array(["", '\ufeff"é 1e5 NaN'], object)}
    inputs = [{"name": name, "datatype": name, "shape": x.shape, "data": x.tolist()} for name, x in arrays.items()]
    send(go(page, server, "echo"), json.dumps({"inputs": inputs}))
    for name, sent in arrays.items():
        text = copied(page, f"Copy {name}.json")
        shown = np.array(json.loads(text, parse_int=float if "F" in name else int), sent.dtype)
        assert repr(shown.tolist()) == repr(sent.tolist()), name
    assert copied(page, "Copy FP32.json").startswith("[0.1, -0, ")


def test_pairs_of_strings_as_a_field_and_as_raw_json(page, unpolled, tmp_path):
    serve(page, unpolled, "pairs", models.identity(tmp_path / "m.onnx", "BYTES", [None, 2]))
    expect(send(page, '[["a", "b"], ["c", "d"]]').locator("pre")).to_have_text('[0] "a", "b"\n[1] "c", "d"')
    page.get_by_role("radio", name="JSON").check()
    typed = page.locator("textarea").input_value()
    pairs = {"name": "x", "datatype": "BYTES", "shape": [2, 2], "data": [["a", "b"], ["c", "d"]]}
    assert json.loads(typed) == {"inputs": [pairs]}
    expect(send(page, typed.replace('"d"', '"raw"'))).to_contain_text('[1] "c", "raw"')
    assert all("raw" in printed for printed in run_snippets(page, tmp_path))
    expect(mistake(page, "[1]")).to_contain_text('an object with a list of "inputs"')


def test_an_output_that_is_a_png_shows_as_a_picture(page, server, unpolled, folder, tmp_path):
    png = (folder / "red.png").read_bytes()
    outputs = (
        f"[Tensor.from_elements('listed', [{png}] * 2), Tensor('row', {png}), Tensor('bare', {png}, [1], 'BYTES')]"
    )
    serve(page, unpolled, "painter", handler(tmp_path / "h.py", f"return {outputs}"))
    pictures = send(page).get_by_role("img")
    expect(pictures).to_have_count(4)
    for picture in pictures.all():
        expect(picture).to_have_js_property("naturalWidth", 6)
    assert [saved(page, f"{name}.png") for name in ("listed-1", "row", "bare")] == [png] * 3


def test_all_of_a_stream_can_be_reached_with_the_newest_and_the_ending_in_view(page, server):
    lines = send(go(page, server, "primes"), "[168]").get_by_role("listitem")
    expect(lines).to_have_count(168)
    expect(lines.last).to_have_text('{"prime": [997]}')
    expect(lines.last).to_be_in_viewport()
    expect(page.get_by_text("Version 1 answered in")).to_be_in_viewport()

    expect(send(page, "[1000]")).to_contain_text("1,000 answers")
    page.get_by_role("button", name="Show earlier answers (800 more)").click()
    expect(lines).to_have_count(1000)
    primes = [json.loads(line)["prime"][0] for line in saved(page, "answers.jsonl").splitlines()]
    assert (len(primes), primes[0], primes[-1]) == (1000, 2, 7919)
    assert lines.all_text_contents() == [f'{{"prime": [{prime}]}}' for prime in primes]


def test_a_stream_that_fails_midway(page, unpolled, tmp_path):
    code = "for n in range(120):\n    yield {'n': [n]}\nraise ValueError('out of paper')"
    answer = send(serve(page, unpolled, "printer", handler(tmp_path / "h.py", code)))
    expect(answer.get_by_role("listitem")).to_have_count(120)
    expect(answer.get_by_role("listitem").last).to_be_in_viewport()
    expect(answer.get_by_text("ValueError")).to_be_in_viewport()


def test_mistakes_are_shown_and_a_stream_can_be_stopped(page, server):
    answer = send(go(page, server, "iris"))
    expect(mistake(page, "[1, 2")).to_contain_text("measurements is not JSON")
    expect(answer).to_contain_text("setosa")
    expect(send(page, "[1, 2]")).to_contain_text("Expected: (-1,4); Actual: (1,2)")
    start(go(page, server, "primes"), "[1000000000000]")
    expect(page.locator("#answer")).to_contain_text("prime")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#ending")).to_contain_text("Stopped")
    expect(page.get_by_role("button", name="Send")).to_be_focused()


def test_a_double_click_sends_once_and_cancels_nothing(page, unpolled, tmp_path):
    serve(page, unpolled, "held", handler(tmp_path / "h.py", f"meet('here', 'go')\n{ECHO}"))
    requests = []
    page.on("request", lambda request: request.url.endswith("/infer") and requests.append(request))
    for count in (1, 2):
        # The first time the model is still at work at the second click, and the second time it has answered.
        page.get_by_role("button", name="Send").dblclick(delay=100)
        (tmp_path / "go").touch()
        expect(page.locator("#ending")).to_contain_text("Version 1 answered")
        assert len(requests) == count


def test_a_request_goes_on_while_another_page_is_open(page, unpolled, tmp_path):
    start(serve(page, unpolled, "held", handler(tmp_path / "h.py", f"meet('here', 'go')\n{ECHO}")))
    go(page, unpolled.server)
    (tmp_path / "go").touch()
    expect(part(go(page, unpolled.server, "held"), "Answer")).to_contain_text("Version 1 answered")


def test_typed_values_outlast_a_version_with_another_shape(page, unpolled, tmp_path):
    models.adder(tmp_path / "1/model.onnx")
    serve(page, unpolled, "reshaped", tmp_path).locator("textarea").fill("[7, 8]")
    models.adder(tmp_path / "2/model.onnx", shape=[1, 2, 1, 2])
    unpolled.server.reload()
    expect(part(page, "Try it")).to_contain_text("FP32 (1,2,1,2), as JSON")
    expect(page.locator("textarea")).to_have_value("[7, 8]")


def test_snippets_are_there_before_sending_and_follow_the_form(page, server):
    assert '{"measurements": [[1, 1, 1, 1]]}' in snippet(go(page, server, "iris"), "curl")
    page.locator("textarea").fill("[7, 8, 9, NaN]")
    assert "[[7, 8, 9, NaN]]" in snippet(page, "curl")
    assert '[[7, 8, 9, float("nan")]]' in snippet(page, "Python")
    page.locator("textarea").fill("[7,")
    expect(page.locator("#curl")).to_have_text(re.compile("^# measurements is not JSON"))
    assert "-F 'x=@\"./image.jpg\"'" in snippet(go(page, server, "colour"), "curl")


def test_looking_at_a_model_that_loads_on_demand_does_not_load_it(page, server):
    expect(part(go(page, server), "Not in memory").get_by_role("link")).to_have_text(["lazy"])
    expect(go(page, server, "lazy").locator("main")).to_contain_text("loads when it is called")
    assert server.runtime("lazy")["loaded"] is False
    page.get_by_role("button", name="Load it now").click()
    expect(send(page)).to_contain_text("2, 2, 2, 2")


def test_a_graph_gets_its_form_once_its_on_demand_model_has_been_loaded(page, unpolled, tmp_path):
    names = " ".join(
        f'tag_to_{side}_tensor_names {{ key: "OVTENSOR" value: "{name}" }}'
        for side, name in (("input", "x"), ("output", "y"))
    )
    ends = "OVTENSOR:x", "OVTENSOR:y"
    folder = graph(tmp_path / "g", *ends, model_node("step", "sleeper", *ends, names))
    sleeper = {"base_path": models.adder(tmp_path / "m.onnx"), "load": "on_demand"}
    assert unpolled.serve(around={"base_path": folder}, sleeper=sleeper).is_success
    go(page, unpolled.server, "around").get_by_role("button", name="Load it now").click()
    expect(send(page)).to_contain_text("2, 2, 2, 2")


def test_a_graph_is_drawn_with_the_time_of_each_step(page, server):
    drawing = go(page, server, "read_digits").locator(".drawing")
    names = ["page", "detect", "crop", "classify", "boxes", "digits"]
    expect(drawing.locator("g text:first-of-type")).to_have_text(names)
    expect(drawing.locator("svg > path")).to_have_count(6)
    drop(page, ROOT / "examples/digits/page.png")
    send(page)
    timed = re.compile(r"^(detect|crop|classify) \d+ [\d.,]+ ms [\d.,]+ ms$")
    expect(part(page, "Time per step").get_by_role("row", name=timed)).to_have_count(3)
    (graph,) = [each for each in server.get("/console-api/overview")["models"] if each["name"] == "read_digits"]
    assert graph["counts"]["queued_seconds"] > 0


@pytest.mark.parametrize("width", [390, 760, 1280])
def test_nothing_scrolls_sideways_and_no_label_breaks(page, server, width):
    page.set_viewport_size({"width": width, "height": 740})
    for model in (None, "read_digits", "broken", MARKUP, "colour"):
        expect(go(page, server, model).locator("table, .failure").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == width
    page.get_by_text("The engine's properties").click()
    count_lines = "all => all.map(th => (r => (r.selectNodeContents(th), r.getClientRects().length))(new Range()))"
    assert set(part(page, "In effect").locator("th").evaluate_all(count_lines)) == {1}
