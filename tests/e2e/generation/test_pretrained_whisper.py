"""What the real whisper-tiny hears in recordings as people make them."""

import json
import subprocess
import zlib

import numpy as np
import pytest
from openai.types.audio import TranscriptionVerbose

from corkage.runtime.turns import at_once
from corkage.tasks.genai.whisper.sound import Sound, Span
from corkage.tasks.speech.audio_files import write_audio
from harness import hub
from harness.generative import client_of
from harness.recordings import RATE, SENTENCE, SPOKEN, STEADY, samples_of, wav
from harness.server import ROOT, Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

GERMAN = samples_of((ROOT / "tests/data/spoken_german.ogg").read_bytes())
REFERENCE = """
import json, sys, torch, transformers
name, samples = json.load(sys.stdin)
processor = transformers.WhisperProcessor.from_pretrained(name)
model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
first = model(features, decoder_input_ids=torch.tensor([[model.config.decoder_start_token_id]])).logits[0, 0]
asked = {"return_timestamps": True, "return_dict_in_generate": True, "output_scores": True, "num_beams": 1}
made = model.generate(features, language="en", task="transcribe", force_unique_generate_call=True, **asked)
tokens = made.sequences[0, -len(made.scores) :].tolist()
logprobs = [scores[0].log_softmax(0)[token].item() for scores, token in zip(made.scores, tokens)]
no_speech = first.softmax(0)[processor.tokenizer.convert_tokens_to_ids("<|nocaptions|>")].item()
print(json.dumps([tokens[:-1], sum(logprobs) / len(logprobs), no_speech]))
"""


@pytest.fixture(scope="module")
def server():
    hub.converters_python()
    with Server("--source_model", hub.WHISPER, "--weight-format", "fp32", "--enable_word_timestamps") as started:
        yield started


def heard(server, samples, **fields):
    request = {
        "model": hub.WHISPER,
        "file": ("a.wav", wav(samples, subtype="FLOAT")),
        "response_format": "verbose_json",
    }
    response = client_of(server).audio.transcriptions.with_raw_response.create(**request, **fields)
    return TranscriptionVerbose.model_validate_json(response.text, strict=True)


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 0.001, round(seconds * RATE))


def with_wild_sample(samples):
    samples = samples.copy()
    samples.flat[samples.size // 2] = 30000
    return samples


def test_tokens_and_scores_equal_those_of_transformers(server):
    levelled = Sound(np.float32(SPOKEN)).levelled(Span(0, len(SPOKEN)))
    asked = json.dumps([hub.WHISPER, levelled.tolist()])
    result = subprocess.run([hub.converters_python(), "-c", REFERENCE], input=asked, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    tokens, *scores = json.loads(result.stdout.splitlines()[-1])
    (segment,) = heard(server, SPOKEN).segments
    assert segment.tokens == tokens
    assert [segment.avg_logprob, segment.no_speech_prob] == pytest.approx(scores, rel=0.05)
    assert segment.compression_ratio == len(SENTENCE) / len(zlib.compress(SENTENCE.encode()))


@pytest.mark.parametrize("name", STEADY)
def test_a_recording_without_speech_has_no_text_and_no_language(server, name):
    whole = heard(server, STEADY[name])
    assert (whole.text, whole.language) == ("", "")


def test_neither_have_beeps_nor_a_tune(server):
    time = np.arange(10 * RATE) / RATE
    pitch = 220 * 2 ** (np.floor(3 * time) * 5 % 12 / 12)
    for samples in (np.sin(2 * np.pi * 1000 * time) * (time % 1 < 0.3), np.sin(2 * np.pi * pitch * time)):
        assert heard(server, 0.2 * samples).text == ""


@pytest.mark.parametrize("name", ["an offset", "hum"])
def test_a_codec_adds_no_words(server, name):
    file = "a.aac", at_once(write_audio(STEADY[name], RATE, "aac"))
    assert client_of(server).audio.transcriptions.create(model=hub.WHISPER, file=file).text == ""


RECORDINGS = {
    "one channel inverted": np.c_[SPOKEN, -SPOKEN],
    "one channel silent": np.c_[0 * SPOKEN, SPOKEN],
    "very quiet": SPOKEN / 3000,
    "floats on the scale of integers": SPOKEN * 32767,
    "one wild sample": with_wild_sample(SPOKEN),
    "inverted, with one wild sample": with_wild_sample(np.c_[SPOKEN, -SPOKEN]),
    "quiet, on an offset": SPOKEN / 100 + 0.5,
    "under a hum": SPOKEN + STEADY["hum"][: len(SPOKEN)] / 10,
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_the_sentence_is_heard(server, name):
    assert heard(server, RECORDINGS[name]).text == SENTENCE


def test_a_lone_word_is_heard_although_whisper_suspects_silence(server):
    whole = heard(server, samples_of((ROOT / "tests/data/spoken_word.flac").read_bytes()), language="en")
    assert (whole.text, [each.no_speech_prob > 0.6 for each in whole.segments]) == ("No.", [True])


def test_a_faint_voice_after_a_loud_one_is_heard(server):
    assert heard(server, np.concatenate([SPOKEN, SPOKEN / 150])).text == f"{SENTENCE} {SENTENCE}"


def test_long_silences_get_no_words_and_shift_no_times(server):
    samples = np.concatenate([hiss(45), SPOKEN, hiss(70), SPOKEN, hiss(8), SPOKEN, hiss(40)])
    starts = np.cumsum([45, 70, 8]) + np.arange(3) * len(SPOKEN) / RATE
    whole = heard(server, samples, timestamp_granularities=["segment", "word"])
    assert [each.text.strip() for each in whole.segments] == [SENTENCE] * 3
    assert [each.start for each in whole.segments] == pytest.approx(starts, abs=0.6)
    assert [each.end for each in whole.segments] == pytest.approx(starts + 2.9, abs=0.6)
    assert [each.start for each in whole.words if each.word == "bottle"] == pytest.approx(starts + 0.92, abs=0.15)


def test_the_language_is_that_of_the_first_speech(server):
    whole = heard(server, np.concatenate([hiss(40), GERMAN]))
    assert (whole.language, whole.text[:12]) == ("german", "Guten Morgen")
    file = ("a.wav", wav(GERMAN))
    translated = client_of(server).audio.translations.create(
        model=hub.WHISPER, file=file, response_format="verbose_json"
    )
    assert (translated.language, "water" in translated.text) == ("english", True)


@pytest.mark.parametrize(("languages", "chosen"), [(["de"], "german"), (["fr", "de"], "german"), (["nl"], "dutch")])
def test_the_language_is_one_of_those_given(server, languages, chosen):
    assert heard(server, GERMAN, languages=languages).language == chosen


def test_keywords_and_the_end_of_a_long_prompt_guide_the_spelling(server):
    assert "Wasser" not in heard(server, GERMAN).text
    assert "Wasser" in heard(server, GERMAN, keywords=["Flasche Wasser"]).text
    assert "Wasser" in heard(server, GERMAN, prompt="Das ist ein Satz. " * 100 + "Eine Flasche Wasser.").text


def test_a_poor_pass_is_tried_again_at_higher_temperatures(server):
    drowned = [SPOKEN + np.random.default_rng(seed).normal(0, 0.15, len(SPOKEN)) for seed in range(4)]
    segments = [segment for samples in drowned for segment in heard(server, samples).segments]
    assert any(each.temperature > 0 for each in segments)
    # One greedy pass repeats itself without end for the last of these.
    assert all(each.compression_ratio < 2.4 for each in segments)


def test_a_speaker_who_repeats_a_sentence_is_not_taken_for_a_loop(server):
    assert heard(server, np.tile(SPOKEN, 4)).text == " ".join([SENTENCE] * 4)
