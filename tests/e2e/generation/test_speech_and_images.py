"""The routes for speech and images, on models that make noise. test_pretrained_generation.py has a real Whisper."""

import base64
import io
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import av
import httpx
import numpy as np
import pytest
import soundfile
from openai.types.audio import (
    SpeechCreateParams,
    TranscriptionCreateParams,
    TranscriptionVerbose,
    TranslationCreateParams,
    TranslationVerbose,
)
from PIL import Image

from corkage.api.openai import audio
from harness.generative import client_of, model_processes, refusal, serving, tiny
from harness.recordings import RECORDING, SPOKEN, STEADY, wav
from harness.server import wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (voices := tiny("speech", folder / "voiced") / "voices").mkdir()
    for seed, path in enumerate((voices / "low.bin", folder / "high.bin")):
        np.random.default_rng(seed).normal(size=512).astype("<f4").tofile(path)
    shutil.copytree(tiny("speech_letters"), tiny("speech", folder / "letters"), dirs_exist_ok=True)
    limits = {"max_resolution": "64x48", "max_num_images_per_prompt": 3, "max_num_inference_steps": 900}
    models = {
        "whisper": {"base_path": tiny("whisper")},
        "speech": {"base_path": tiny("speech")},
        "letters": {"base_path": "letters"},
        "voiced": {"base_path": "voiced", "voices": {"high": "../high.bin"}},
        "painter": {"base_path": tiny("diffusion"), "default_num_inference_steps": 2, **limits},
    }
    with serving(folder, models) as started:
        yield started


def transcribe(server, file=RECORDING, route="transcriptions", **fields):
    return server.http.post(f"/v1/audio/{route}", data={"model": "whisper"} | fields, files={"file": ("a", file)})


def test_every_format_of_a_transcription_has_the_same_text(server):
    create = client_of(server).audio.transcriptions.create
    request = {"model": "whisper", "file": ("a.ogg", RECORDING)}
    whole = create(**request, response_format="verbose_json")
    assert whole.text
    assert create(**request).text == create(**request, response_format="text").strip() == whole.text
    *deltas, done = create(**request, stream=True)
    assert (done.text, bool(deltas)) == (whole.text, True)
    assert (whole.language, whole.duration) == (
        "english",
        pytest.approx(soundfile.info(io.BytesIO(RECORDING)).duration, abs=1e-3),
    )
    assert all(0 <= segment.start <= segment.end <= whole.duration for segment in whole.segments)
    assert re.match(r"1\n00:00:\d\d,\d{3} --> 00:00:\d\d,\d{3}\n", create(**request, response_format="srt"))
    assert re.match(r"WEBVTT\n\n00:00:\d\d\.\d{3} --> ", create(**request, response_format="vtt"))
    assert transcribe(server, route="translations", response_format="verbose_json").json()["task"] == "translate"


def segments(server, file=RECORDING, **fields):
    return transcribe(server, file, response_format="verbose_json", **fields).raise_for_status().json()["segments"]


@pytest.mark.parametrize(
    ("route", "kind"), [("transcriptions", TranscriptionVerbose), ("translations", TranslationVerbose)]
)
def test_verbose_json_has_all_that_openais_types_require(server, route, kind):
    whole = kind.model_validate_json(transcribe(server, route=route, response_format="verbose_json").text, strict=True)
    first = whole.segments[0]
    # A model with random weights finds each of its 1,765 tokens about as likely as any other.
    assert (-8 < first.avg_logprob < -3, 1e-4 < first.no_speech_prob < 1e-2) == (True, True)


def test_the_end_of_a_long_prompt_counts_and_so_do_keywords(server):
    end = "and then they asked for a glass of Merlot."
    assert segments(server, prompt="wine " * 5000 + end) == segments(server, prompt=f"Beer {end}") != segments(server)
    assert segments(server, **{"keywords[]": ["Merlot"], "chunking_strategy": "auto"}) != segments(server)


def test_a_temperature_that_is_asked_for_is_kept(server):
    # A model with random weights now and then samples no text at all.
    first = wait_until(lambda: segments(server, temperature=0.7), "some text")
    second = wait_until(lambda: (found := segments(server, temperature=0.7)) != first and found, "another text")
    assert {each["temperature"] for each in first + second} == {0.7}


@pytest.mark.parametrize("name", STEADY)
def test_a_recording_without_speech_has_no_text(server, name):
    create, file = client_of(server).audio.transcriptions.create, ("a.wav", wav(STEADY[name]))
    whole = create(model="whisper", file=file, response_format="verbose_json")
    assert (whole.text, whole.segments, whole.duration) == ("", [], 5)
    assert [each.text for each in create(model="whisper", file=file, stream=True)] == [""]


def test_nothing_is_written_for_the_silence_within_a_recording(server):
    silence = np.zeros(40 * 16000)
    heard = segments(server, wav(np.concatenate([silence, SPOKEN, silence, SPOKEN, silence])))
    starts = [40, 80 + len(SPOKEN) / 16000]
    places = [[at - 1 < each["start"] <= each["end"] < at + 4 for at in starts] for each in heard]
    assert {tuple(each) for each in places} == {(True, False), (False, True)}


@pytest.mark.parametrize(
    ("parameters", "ours"),
    [
        (TranscriptionCreateParams, audio.TranscriptionRequest),
        (TranslationCreateParams, audio.TranscriptionRequest),
        (SpeechCreateParams, audio.SpeechRequest),
    ],
)
def test_no_field_of_openais_client_is_passed_over(parameters, ours):
    theirs = {name for each in get_args(parameters) or [parameters] for name in each.__annotations__}
    assert theirs - {*ours.model_fields, *ours.refused} == set()


@pytest.mark.parametrize(
    ("file", "fields", "complaint"),
    [
        (b"", {}, "WAV, MP3, FLAC, Ogg"),
        (b"ffconcat version 1.0\nfile other.wav\n", {}, "WAV, MP3, FLAC, Ogg"),
        (wav(np.zeros(0)), {}, "no sound"),
        (wav(np.sin(np.arange(16000)))[:20000], {}, "cut short"),
        (wav(np.sin(np.arange(16000)), format="FLAC")[:-100], {}, "cut short"),
        (wav(np.float32([0, np.nan] * 50), subtype="FLOAT"), {}, "not finite"),
        (RECORDING, {"language": "xx"}, "Expected: one of en"),
        (RECORDING[:-100], {}, "cut short"),
        (RECORDING, {"languages[]": ["en", "de"]}, "Invalid languages - Expected: one of en"),
        (RECORDING, {"languages[]": "en", "language": "en"}, "either language or languages"),
        (RECORDING, {"keywords[]": ["Merlot"] * 4}, "at most 23 tokens"),
        (RECORDING, {"chunking_strategy[type]": "server_vad"}, "chunking_strategy"),
        (RECORDING, {"known_speaker_references[]": "data:"}, "who speaks"),
        (RECORDING, {"include[]": "logprobs"}, "include"),
        (RECORDING, {"timestamp_granularities[]": "segment", "response_format": "text"}, "no place"),
        (RECORDING, {"timestamp_granularities[]": "word"}, "enable_word_timestamps"),
        (RECORDING, {"response_format": "diarized_json"}, "response_format"),
        (RECORDING, {"stream": "true", "response_format": "srt"}, "stream"),
        (RECORDING, {"temperature": "warm"}, "temperature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_transcription_is_refused_and_the_process_goes_on(server, file, fields, complaint):
    processes = model_processes(server)
    assert complaint in refusal(transcribe(server, file, **fields))["message"]
    assert transcribe(server, wav(np.zeros(10))).status_code == 200
    assert model_processes(server) == processes


def test_a_recording_past_the_limit_is_refused_although_its_file_is_small(server):
    silence = wav(np.zeros(8000 * 1801, np.int16), 8000, format="FLAC")
    assert "at most 1800 s" in refusal(transcribe(server, silence), 413)["message"]


def test_a_form_is_required(server):
    assert (
        "multipart/form-data"
        in refusal(server.http.post("/v1/audio/transcriptions", json={"model": "whisper"}))["message"]
    )
    assert (
        "file is required"
        in refusal(server.http.post("/v1/audio/transcriptions", files={"model": (None, "whisper")}))["message"]
    )


def speak(server, model="speech", **fields):
    return server.http.post("/v1/audio/speech", json={"model": model, "input": "The wine is red."} | fields)


def test_speech_is_mp3_unless_another_format_is_asked_for(server):
    response = client_of(server).audio.speech.create(model="speech", input="The wine is red.", voice="alloy")
    samples, rate = soundfile.read(io.BytesIO(response.content))
    assert (response.response.headers["content-type"], rate, bool(samples.std())) == ("audio/mpeg", 16000, True)
    assert soundfile.info(io.BytesIO(response.content)).format == "MP3"
    for kind, container in (("flac", "flac"), ("wav", "wav"), ("opus", "ogg"), ("aac", "aac")):
        with av.open(io.BytesIO(speak(server, response_format=kind).content)) as file:
            seconds = sum(frame.samples / frame.sample_rate for frame in file.decode())
            assert (file.format.name, seconds) == (container, pytest.approx(len(samples) / rate, abs=0.15))
    assert len(speak(server, response_format="pcm").content) == 2 * len(samples) * 24000 // rate


def test_each_voice_sounds_different(server):
    assert (
        len({speak(server, "voiced", voice=voice).raise_for_status().content for voice in ("low", "high", None)}) == 3
    )
    assert "one of low, high" in refusal(speak(server, "voiced", voice="alloy"))["message"]
    assert speak(server, "voiced", voice={"id": "high"}).content == speak(server, "voiced", voice="high").content


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("input", " "),
        ("input", "x" * 500),
        ("speed", 2),
        ("language", "de"),
        ("stream_format", "sse"),
        ("instructions", "Sing."),
    ],
)
def test_what_speech_cannot_honour_is_refused_by_name(server, field, value):
    assert refusal(speak(server, **{field: value}))["param"] == field


@pytest.mark.parametrize(
    ("text", "unknown"),
    [("Take 10 of them.", "1"), ("Ten €, please.", "€"), ("Five % off", "%"), ("Say 葡萄", "葡"), ("Two + two", "+")],
)
def test_a_character_that_the_model_would_leave_unspoken_is_refused(server, text, unknown):
    error = refusal(speak(server, "letters", input=text))
    assert (error["param"], repr(unknown) in error["message"]) == ("input", True)
    assert speak(server, "speech", input=text).status_code == 200


def test_punctuation_that_nobody_speaks_may_be_unknown_to_the_model(server):
    assert speak(server, "letters", input="“Red” (and dry):\nthat is the wine…").status_code == 200


def paint(server, **fields):
    return server.http.post("/v1/images/generations", json={"model": "painter", "prompt": "a glass"} | fields)


def pixels_of(data):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data))))


def painted(server, **fields):
    return [pixels_of(each["b64_json"]) for each in paint(server, **fields).raise_for_status().json()["data"]]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_images_have_their_size_and_count_and_follow_their_seed(server):
    made = client_of(server).images.generate(model="painter", prompt="a glass", size="48x16", n=2).data
    first, second = (pixels_of(each.b64_json) for each in made)
    assert first.shape == second.shape == (16, 48, 3)
    assert (first != second).any()
    assert np.array_equal(painted(server, rng_seed=3, width=16, height=32), painted(server, rng_seed=3, size="16x32"))
    assert not np.array_equal(painted(server), painted(server))
    for change in (
        {"num_inference_steps": 3},
        {"guidance_scale": 1},
        {"negative_prompt": "a cup"},
        {"prompt": "a cup"},
    ):
        assert not np.array_equal(painted(server, rng_seed=3), painted(server, rng_seed=3, **change)), change


def test_values_that_ask_for_nothing_change_no_image(server):
    usual = {"stream": False, "quality": "auto", "background": "auto", "moderation": "auto", "partial_images": 0}
    usual |= {"output_compression": 100, "output_format": "png", "safety_identifier": "someone"}
    request, images = {"model": "painter", "prompt": "a glass", "extra_body": {"rng_seed": 1}}, client_of(server).images
    assert images.generate(**request, **usual).data == images.generate(**request).data
    request["image"] = png(np.zeros((16, 16, 3), np.uint8))
    assert images.edit(**request, **usual, input_fidelity="low", store=False).data == images.edit(**request).data


def test_an_edit_takes_both_kinds_of_mask(server):
    image, white = np.random.default_rng(0).integers(0, 256, (35, 50, 3), np.uint8), np.zeros((35, 50), np.uint8)
    white[:, 25:] = 255

    def edited(**fields):
        request = {"model": "painter", "prompt": "a glass", "image": png(image), "extra_body": {"rng_seed": 1}}
        return [pixels_of(each.b64_json) for each in client_of(server).images.edit(**request, **fields).data]

    assert edited()[0].shape == (32, 48, 3)
    assert np.array_equal(edited(mask=png(white), n=2), edited(mask=png(np.dstack([image, 255 - white])), n=2))
    assert not np.array_equal(edited(mask=png(white)), edited(mask=png(255 - white)))


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"num_inference_steps": 0}, "num_inference_steps"),
        ({"num_inference_steps": 901}, "at most 900"),
        ({"size": "64x64"}, "at most 64x48"),
        ({"size": "33x32"}, "divisible"),
        ({"size": "large"}, "512x512"),
        ({"width": 32}, "both width and height"),
        ({"n": 4}, "at most 3"),
        ({"strength": 0.1}, "strength"),
        ({"prompt_2": "x"}, "Prompt 2"),
        ({"quality": "hd"}, "quality"),
        ({"prompt": "x" * 78}, "at most 77 tokens; Actual: 78"),
        ({"negative_prompt": "x" * 78}, "The negative_prompt is too long"),
        ({"stream": True}, "stream"),
        ({"background": "transparent"}, "background"),
        ({"style": "vivid"}, "style"),
        ({"response_format": "url"}, "b64_json"),
    ],
)
def test_a_bad_image_request_is_refused_and_another_client_is_answered(server, fields, complaint):
    processes = model_processes(server)
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(painted, server, num_inference_steps=10)
        assert complaint in refusal(paint(server, **fields))["message"]
        assert bystander.result()[0].shape == (32, 32, 3)
    assert model_processes(server) == processes


def test_an_image_that_nobody_waits_for_is_given_up(server):
    request = {"model": "painter", "prompt": "a", "num_inference_steps": 900, "n": 3, "size": "64x48"}
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/images/generations", json=request, timeout=0.3)
    wait_until(lambda: server.metric("ovms_current_requests", name="painter") == 0, "the call to end")
    assert len(painted(server)) == 1
