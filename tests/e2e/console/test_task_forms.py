"""The console's chat, and its forms for the other tasks."""

import json
import re

import cv2
import joblib
import numpy as np
import pandas as pd
import pytest
import soundfile
from playwright.sync_api import expect
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from harness.console import drop, go, mistake, part, run_snippets, saved, send, start
from harness.generative import content, language, serving, tiny
from harness.labelling_models import colour_model, mood_model, patch_model, picture, tag_model
from harness.server import ROOT
from harness.text_models import TextModel, assert_close, sentence

pytestmark = pytest.mark.slow
TEXTS = [sentence(5, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module")
def encoders(folder):
    embedders = [TextModel(folder / f"embedder/{version}", seed=version) for version in (1, 2)]
    return embedders[0], TextModel(folder / "ranker", ranks=True)


@pytest.fixture(scope="module")
def server(browser, folder, encoders):
    entries = {
        "embedder": {"task": "embeddings", "pooling": "MEAN", "version_labels": {"old": 1}},
        "ranker": {"task": "rerank"},
        "moods": {"base_path": mood_model(folder / "moods").folder},
        "tags": {"base_path": tag_model(folder / "tags").folder},
        "colours": {"base_path": colour_model(folder / "colours")},
        "patches": {"base_path": patch_model(folder / "patches")},
        "talker": language(),
        "seer": {"base_path": tiny("vision"), "task": "text_generation"},
        "whisper": {"base_path": tiny("whisper")},
        "speech": {"base_path": tiny("speech")},
        "painter": {"base_path": tiny("diffusion"), "default_num_inference_steps": 2},
    }
    with serving(folder, entries) as running:
        yield running


def greedy(page, tokens):
    page.get_by_text("Settings").click()
    page.get_by_label("Most tokens").fill(str(tokens))
    page.get_by_label("Temperature").fill("0")
    return page


def test_embeddings_of_a_chosen_version(page, server, folder, encoders):
    expect(send(go(page, server, "embedder"), "\n".join(TEXTS))).to_contain_text("Version 2 answered")
    page.get_by_role("combobox", name="Version").select_option(value="old")
    answer, expected = send(page), encoders[0].means(TEXTS)
    expect(answer).to_contain_text("Version 1 answered")
    assert_close(json.loads(saved(page, "embeddings.json")), expected)
    cosines = np.float64(answer.get_by_role("cell").all_text_contents())
    np.testing.assert_allclose(cosines, expected @ expected[0], atol=1e-3)
    assert all("embedding" in printed for printed in run_snippets(page, folder))


def test_ovms_s_key_is_asked_for_only_when_a_task_needs_it(page, encoders, tmp_path):
    entries = {"ranker": {"base_path": encoders[1].folder, "task": "rerank"}}
    with serving(tmp_path, entries, env={"API_KEY": "for-tasks"}) as guarded:
        expect(send(go(page, guarded, "ranker"))).to_contain_text("key is missing or wrong")
        expect(go(page, guarded).get_by_label("API key")).to_have_count(0)
        send(go(page, guarded, "ranker"))
        page.get_by_label("API key").fill("for-tasks")
        page.get_by_role("button", name="Continue").click()
        expect(send(page)).to_contain_text("Version 1 answered")


def test_rerank(page, server, folder, encoders):
    go(page, server, "ranker").get_by_label("Query").fill(query := sentence(3, 9))
    order = np.argsort(-encoders[1].scores(query, TEXTS))
    expect(send(page, "\n".join(TEXTS)).locator("th[scope=row]")).to_have_text([TEXTS[index] for index in order])
    assert all("relevance_score" in printed for printed in run_snippets(page, folder))


def test_a_text_s_classes_and_entities(page, server, folder):
    def reply(model, text):
        return server.http.post(f"/v2/models/{model}/infer", json={"inputs": text}).json()

    answer = send(go(page, server, "moods"), TEXTS[0])
    expect(answer).to_contain_text("Version 1 answered")
    expect(answer.locator("th[scope=row]")).to_have_text([each["label"] for each in reply("moods", TEXTS[0])[0]])
    assert all("glad" in printed for printed in run_snippets(page, folder))
    answer = send(go(page, server, "tags"), text := f"🍷 <b> {TEXTS[1]}")
    expect(answer.locator(".entities")).to_have_text(text)
    expect(answer.locator("mark")).to_have_text([text[each["start"] : each["end"]] for each in reply("tags", text)])
    assert all("entity_group" in printed for printed in run_snippets(page, folder))


def test_an_image_s_classes_and_objects(page, server, folder):
    (folder / "a red.png").write_bytes(picture("red"))
    for model, rows in {"colours": ["red", "green", "blue"], "patches": ["red"]}.items():
        expect(mistake(go(page, server, model))).to_contain_text("Choose an image")
        drop(page, folder / "a red.png")
        expect(send(page).locator("th[scope=row]")).to_have_text(rows)
        assert all("red" in printed for printed in run_snippets(page, folder))
    expect(page.locator(".boxed rect")).to_have_attribute("width", "20")


def test_a_library_s_model_takes_its_columns_as_fields(page, tmp_path):
    table = pd.DataFrame({"spend": [1.0, 2, 8, 9], "city": ["Lyon", "Porto"] * 2})
    columns = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    joblib.dump(
        make_pipeline(columns, LogisticRegression()).fit(table, ["stay", "stay", "churn", "churn"]),
        tmp_path / "churn.joblib",
    )
    with serving(tmp_path, {"churn": {"base_path": tmp_path / "churn.joblib"}}) as own:
        go(page, own, "churn").get_by_label("city").fill("Lyon")
        page.get_by_label("spend").fill("[9]")
        expect(send(page).locator(".classes th[scope=row]")).to_have_text(["churn", "stay"])


def test_a_chat_keeps_its_history(page, server, folder):
    message, messages = greedy(go(page, server, "talker"), 6).get_by_label("Message").first, []
    for question in ("Which wine is red?", "<b>Why?</b>"):
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": content(server, "talker", messages=messages, max_tokens=6)})
        message.fill(question)
        message.press("Enter")
        expect(page.locator(".turns .user").last).to_have_text(question)
        expect(page.locator("#ending")).to_contain_text(re.compile(r"Version 1 answered .* wrote 6 tokens"))
        expect(message).to_have_value("")
    assert json.loads(saved(page, "chat.json")) == messages
    expect(page.locator(".turns .assistant").last).to_contain_text("cut this answer short")

    message.fill("More")
    curl, python = run_snippets(page, folder)
    third = content(server, "talker", messages=[*messages, {"role": "user", "content": "More"}], max_tokens=6)
    assert (curl.split()[-1], python.split()) == ("[DONE]", third.split())
    page.get_by_role("button", name="New chat").click()
    assert json.loads(saved(page, "chat.json")) == []


def test_a_refused_message_stays_in_its_field(page, server):
    expect(send(go(page, server, "talker"), text := "wine " * 20_000).locator(".failure")).to_contain_text("tokens")
    expect(page.locator("textarea").first).to_have_value(text)
    expect(page.locator(".turns > *")).to_have_count(0)


def test_a_chat_with_an_image(page, server, tmp_path):
    cv2.imwrite(tmp_path / "grey.png", np.full((8, 8, 3), 99, np.uint8))
    drop(greedy(go(page, server, "seer"), 2), tmp_path / "grey.png")
    expect(send(page)).to_contain_text(re.compile("Version 1 answered.*With 1 image"))
    assert json.loads(saved(page, "chat.json"))[0]["content"][1]["image_url"]["url"].startswith("data:")


def test_a_recording_is_written_down(page, server):
    recording = ROOT / "tests/data/spoken_sentence.ogg"
    expect(mistake(go(page, server, "whisper"))).to_contain_text("Choose a recording")
    drop(page, recording)
    expect(send(page)).to_contain_text("Version 1 answered")
    curl, _ = run_snippets(page, recording.parent)
    assert saved(page, "transcript.txt").decode() == json.loads(curl)["text"]


def test_speech_can_be_played_and_an_image_is_shown(page, server, tmp_path):
    player = send(go(page, server, "speech")).locator("audio")
    expect(player).to_have_js_property("readyState", 4)
    run_snippets(page, tmp_path)
    assert soundfile.info(tmp_path / "speech.mp3").duration > 0

    go(page, server, "painter").get_by_label("Size").fill("48x32")
    start(page)
    expect(part(page, "Answer").get_by_role("img")).to_have_js_property("naturalWidth", 48)
    assert all("b64_json" in printed for printed in run_snippets(page, tmp_path))
