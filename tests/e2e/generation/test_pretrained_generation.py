"""Real models from the hub, converted by the real optimum-cli. The spoken sentence was made with espeak-ng."""

import io
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import soxr
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from harness import hub
from harness.generative import asking, client_of, content, reply
from harness.server import ROOT, Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHAT, WHISPER = hub.SMOLLM, hub.WHISPER
SENTENCE = "Please bring a bottle of red wine to the table."
QUESTIONS = ["What is the capital of France?", "Write a haiku about wine 🍷.", "Zähle bis fünf.", "Add 12 and 30."]
IN_A_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "The weather in a city", "parameters": IN_A_CITY},
}
REFERENCE = """
import json, sys, torch, transformers
name, questions = json.load(sys.stdin)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
answers = []
for question in questions:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = model.generate(prompt, max_new_tokens=40, do_sample=False)[0, prompt.shape[1] :]
    answers.append([tokenizer.decode(answer, skip_special_tokens=True), prompt.shape[1], len(answer)])
print(json.dumps(answers))
"""


class City(BaseModel):
    name: str
    country: str
    # Without a bound, this model adds zeros for ever.
    population: int = Field(le=10**8)


@pytest.fixture(scope="module")
def server():
    hub.converters_python()
    with Server("--source_model", CHAT, "--weight-format", "fp32") as started:
        yield started


def test_greedy_answers_equal_those_of_transformers_alone_and_among_eight_others(server):
    asked = json.dumps([CHAT, QUESTIONS])
    result = subprocess.run([hub.converters_python(), "-c", REFERENCE], input=asked, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = json.loads(result.stdout.splitlines()[-1])

    def answer(question):
        whole = reply(server, CHAT, messages=asking(question), max_tokens=40)
        return [
            whole["choices"][0]["message"]["content"],
            whole["usage"]["prompt_tokens"],
            whole["usage"]["completion_tokens"],
        ]

    assert list(map(answer, QUESTIONS)) == expected
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(answer, QUESTIONS * 3)) == expected * 3


def test_openais_client_streams_and_gets_a_structure_and_a_call(server):
    completions, request = client_of(server).chat.completions, {"model": CHAT, "temperature": 0, "max_tokens": 100}
    chunks = completions.create(**request, messages=asking(QUESTIONS[0]), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of France is Paris."
    city = (
        completions.parse(**request, messages=asking("Describe Paris."), response_format=City).choices[0].message.parsed
    )
    assert (city.name, city.country) == ("Paris", "France")
    forced = {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    (call,) = (
        completions.create(**request, **forced, messages=asking("What is the weather in Paris?"))
        .choices[0]
        .message.tool_calls
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})


def test_langchain_streams_and_gets_a_structure_and_a_call(server):
    model = ChatOpenAI(
        model=CHAT, base_url=f"http://{server.rest_address}/v1", api_key="x", temperature=0, max_tokens=100
    )
    assert "".join(chunk.content for chunk in model.stream(QUESTIONS[0])) == "The capital of France is Paris."
    assert model.with_structured_output(City).invoke("Describe Paris.").country == "France"
    (call,) = model.bind_tools([WEATHER], tool_choice="weather").invoke("What is the weather in Paris?").tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Paris"})


def test_bounds_and_patterns_leave_the_model_its_own_answer(server):
    class Offer(BaseModel):
        price: float = Field(ge=0)
        url: str = Field(pattern="^https://")

    question = asking("The price is 0.75 and the url is https://example.org. Give both as JSON.")
    parsed = client_of(server).chat.completions.parse(
        model=CHAT, messages=question, response_format=Offer, temperature=0
    )
    assert parsed.choices[0].message.parsed == Offer(price=0.75, url="https://example.org")


def test_an_ambiguous_pattern_gets_no_other_request_blamed(server):
    ambiguous, digits = ({"type": "regex", "pattern": each} for each in (r"(\w+\s?){1,40}", "[0-9,]{60}"))
    with ThreadPoolExecutor(1) as pool:
        costly = pool.submit(
            reply, server, CHAT, messages=asking("Write about wine."), response_format=ambiguous, max_tokens=30
        )
        assert len(content(server, CHAT, response_format=digits)) == 60
        assert costly.result()["choices"][0]["message"]["content"]


def test_whisper_writes_a_sentence_down_from_any_kind_of_file():
    hub.converters_python()
    samples, rate = soundfile.read(ROOT / "tests/data/spoken_sentence.ogg")

    def recording(kind, new_rate, channels, samples=samples):
        sound = np.repeat(soxr.resample(samples, rate, new_rate)[:, None], channels, axis=1)
        soundfile.write(file := io.BytesIO(), sound, new_rate, format=kind)
        return "recording", file.getvalue()

    with Server("--source_model", WHISPER, "--enable_word_timestamps") as server:
        audio = client_of(server).audio
        for form in (("WAV", 16000, 1), ("MP3", 44100, 2), ("FLAC", 96000, 6), ("OGG", 22050, 1)):
            assert audio.transcriptions.create(model=WHISPER, file=recording(*form)).text == SENTENCE, form
        assert "bottle" in audio.translations.create(model=WHISPER, file=recording("WAV", 16000, 1)).text
        # The second sentence lies past Whisper's window of 30 seconds.
        twice = recording("WAV", 16000, 1, np.concatenate([samples, np.zeros(30 * rate), samples]))
        timed = {"response_format": "verbose_json", "timestamp_granularities": ["segment", "word"]}
        whole = audio.transcriptions.create(model=WHISPER, file=twice, language="en", **timed)
    first, second = (word.start for word in whole.words if word.word == "bottle")
    assert second - first == pytest.approx(30 + len(samples) / rate, abs=0.5)
    assert whole.segments[-1].end > 30
