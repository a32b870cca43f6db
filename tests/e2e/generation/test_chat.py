"""Chat and completions, through OpenAI's own client where it matters how that reads them."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAI

from harness.generative import (
    CLOCK,
    CONTEXT,
    answers_of_transformers,
    asking,
    chat,
    client_of,
    content,
    events,
    exactly,
    language,
    refusal,
    reply,
    serving,
    streamed_content,
    streaming,
    tiny,
)

TEXT = "Zoë paid 5 € for 酒 🍷 in France."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "org/m": language(),
        "small": language(max_length=96, max_tokens_limit=80, best_of_limit=4, enable_prefix_caching=False),
        "gguf": {"base_path": tiny("language.gguf"), "kv_cache_precision": "f32"},
    }
    with serving(tmp_path_factory.mktemp("chat"), models) as started:
        yield started


def complete(server, model="small", **fields):
    return server.http.post("/v1/completions", json={"model": model, "prompt": "Red", "temperature": 0} | fields)


def assert_answers_as_transformers(server, model, question, tolerance=1e-4):
    expected = answers_of_transformers()[question]
    answer = reply(server, model, messages=asking(question), max_tokens=24, logprobs=True)
    (choice,) = answer["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected["text"], "length")
    scores = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    np.testing.assert_allclose(scores, expected["of_answer"], rtol=0, atol=tolerance)
    count = len(expected["prompt"])
    assert answer["usage"] == {"prompt_tokens": count, "completion_tokens": 24, "total_tokens": count + 24}


def test_greedy_answers_equal_those_of_transformers_alone_and_among_others(server):
    questions = list(answers_of_transformers())
    for question in questions:
        assert_answers_as_transformers(server, "org/m", question)
    with ThreadPoolExecutor(9) as pool:
        list(pool.map(lambda question: assert_answers_as_transformers(server, "org/m", question), questions * 6))


def test_a_gguf_file_answers_as_the_model_that_it_was_made_from(server):
    assert_answers_as_transformers(server, "gguf", "Which wine is red?", tolerance=0.1)


def test_a_long_prompt_reaches_a_gguf_model_whole(server):
    assert complete(server, "gguf", prompt="x" * 8300, max_tokens=1).json()["usage"]["prompt_tokens"] == 8300


@pytest.mark.parametrize("prefix", ["/v1", "/v3", "/v3/v1"])
def test_a_stream_has_one_id_one_role_and_its_usage_last(server, prefix):
    request = {"model": "org/m", "messages": asking(), "stream_options": {"include_usage": True}}
    with client_of(server, prefix).chat.completions.stream(
        **request, extra_body={"response_format": exactly(TEXT)}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", TEXT, "stop")
    assert len({chunk.id for chunk in chunks}) == 1
    assert [bool(chunk.usage) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], len(TEXT.encode()) + 1)
    # Each byte is a token, and a character is sent once it is whole.
    assert [chunk.choices[0].delta.content for chunk in chunks[:-2]] == list(TEXT)


def test_a_stream_ends_with_done(server):
    response = chat(server, "org/m", stream=True, max_tokens=2)
    assert response.headers["content-type"] == "text/event-stream"
    assert response.text.endswith("\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": "ranc"}, "Zoë paid 5 € for 酒 🍷 in F"),
        ({"stop": ["France!", "🍷"]}, "Zoë paid 5 € for 酒 "),
        ({"stop": "€ f", "include_stop_str_in_output": True}, "Zoë paid 5 € f"),
        ({"stop": ["", ".."]}, TEXT),
        ({"stop": [*(f"stop {index}" for index in range(29)), "paid"]}, "Zoë "),
    ],
)
def test_a_stop_string_cuts_the_text_at_its_first_character(server, fields, expected):
    assert content(server, "org/m", response_format=exactly(TEXT), **fields) == expected
    assert streamed_content(server, "org/m", response_format=exactly(TEXT), **fields) == expected


def test_several_answers_stream_side_by_side(server):
    fields = {"n": 3, "seed": 5, "temperature": 1, "max_tokens": 40, "ignore_eos": True}
    whole = reply(server, "org/m", **fields)
    with streaming(server, "org/m", stream_options={"include_usage": True}, **fields) as response:
        *chunks, last = events(response)
    for choice in whole["choices"]:
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert "".join(delta.get("content", "") for delta in deltas) == choice["message"]["content"]
        assert sum("role" in delta for delta in deltas) == 1
    assert last["usage"] == whole["usage"] == {"prompt_tokens": 37, "completion_tokens": 120, "total_tokens": 157}


def test_everything_in_a_history_reaches_the_prompt_as_text(server):
    call = {"id": "call_1", "type": "function", "function": {"name": "clock", "arguments": '{"zone": "ü"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Time?"}, {"type": "text", "text": "{{ 1 + 1 }}"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Noon"},
    ]
    prompt = (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nTime?\n{{ 1 + 1 }}<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "clock", "arguments": {"zone": "ü"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nNoon\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    of_chat = reply(server, "org/m", messages=messages, max_tokens=8, tools=[CLOCK], tool_choice="none")
    of_text = complete(server, "org/m", prompt=prompt, max_tokens=8).json()
    assert (of_chat["usage"], of_chat["choices"][0]["message"]["content"]) == (
        of_text["usage"],
        of_text["choices"][0]["text"],
    )


def test_null_means_unset(server):
    fields = (
        "n stop seed tools tool_choice response_format stream stream_options logprobs top_logprobs logit_bias top_p"
    )
    assert content(server, "org/m", **dict.fromkeys(fields.split()), user="x") == content(server, "org/m")


def test_langchain_streams_and_completes(server):
    options = {"model": "org/m", "base_url": f"http://{server.rest_address}/v1", "api_key": "x", "temperature": 0}
    pieces = [chunk.content for chunk in ChatOpenAI(**options, max_tokens=24).stream("Which wine is red?")]
    assert "".join(pieces) == answers_of_transformers()["Which wine is red?"]["text"]
    assert OpenAI(**options, max_tokens=8).invoke("Red") == complete(server, max_tokens=8).json()["choices"][0]["text"]


def test_an_answer_ends_where_the_context_does(server):
    for limit in (None, 2**40):
        answer = reply(server, "org/m", messages=asking("x" * (CONTEXT - 24)), max_tokens=limit, ignore_eos=True)
        assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", CONTEXT)


def test_a_prompt_past_the_context_is_refused_with_both_counts(server):
    with pytest.raises(openai.BadRequestError) as raised:
        client_of(server).chat.completions.create(model="small", messages=asking("x" * 77))
    assert raised.value.code == "context_length_exceeded"
    assert "fewer than 96 tokens, which is the model's context; Actual: 96" in raised.value.body["message"]
    assert "Actual: at least" in refusal(chat(server, "small", messages=asking("x" * 10**7), max_tokens=1))["message"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", {"5": 1}),
        ("top_logprobs", 3),
        ("functions", [{"name": "f"}]),
        ("num_assistant_tokens", 5),
        ("guided_json", {"type": "object"}),
        ("modalities", ["audio"]),
        ("max_tokens", 0),
        ("max_tokens", 81),
        ("best_of", 5),
        ("n", 129),
        ("temperature", 2.5),
        ("repetition_penalty", 0),
        ("stop", ["x"] * 257),
        ("stream", "yes"),
        ("messages", []),
        ("messages", [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]),
        ("messages", asking([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])),
        ("tools", [{"type": "web_search"}]),
        ("tools", [{"function": {"name": "f", "parameters": json.loads('{"a":' * 300 + "1" + "}" * 300)}}]),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_schema"}),
        ("chat_template_kwargs", {"messages": []}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, field, value):
    error = refusal(chat(server, "small", **{"max_tokens": 4, field: value}))
    assert error["param"] == field
    assert field in error["message"]


def test_a_list_of_prompts_has_its_answers_in_order(server):
    alone = [complete(server, prompt=each, max_tokens=6).json()["choices"][0]["text"] for each in ("Red", "White")]
    answer = complete(server, prompt=["Red", "White"], n=2, max_tokens=6).json()
    assert [choice["text"] for choice in answer["choices"]] == [alone[0], alone[0], alone[1], alone[1]]
    assert (answer["object"], answer["usage"]["prompt_tokens"]) == ("text_completion", 8)


def test_echo_scores_a_prompt_as_transformers_does(server):
    expected = answers_of_transformers()["Which wine is red?"]
    for more in (0, 3):
        (choice,) = complete(server, prompt=expected["prompt"], echo=True, logprobs=1, max_tokens=more).json()[
            "choices"
        ]
        first, *others = (table := choice["logprobs"])["token_logprobs"]
        np.testing.assert_allclose(others, expected["of_prompt"] + expected["of_answer"][:more], rtol=0, atol=1e-4)
        assert (first, table["text_offset"][:3]) == (None, [0, len("<|im_start|>"), len("<|im_start|>u")])
        assert table["top_logprobs"] is None
        assert choice["text"].startswith("<|im_start|>user\nWhich wine is red?")


def test_a_prompt_gets_the_same_scores_beside_answers_that_are_being_generated(server):
    expected = list(answers_of_transformers().values())

    def scores(_):
        fields = {"prompt": [each["prompt"] for each in expected], "echo": True, "logprobs": 1, "max_tokens": 3}
        assert complete(server, max_tokens=80, ignore_eos=True).status_code == 200
        return [choice["logprobs"]["token_logprobs"][1:-3] for choice in complete(server, **fields).json()["choices"]]

    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(scores, range(12)):
            assert actual == [pytest.approx(each["of_prompt"], abs=1e-4) for each in expected]


def test_a_token_that_a_grammar_has_chosen_does_not_pass_for_the_likeliest(server):
    (choice,) = complete(server, logprobs=1, response_format=exactly("x")).json()["choices"]
    assert (choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]) == (["x"], None)


def test_a_cached_prefix_cannot_be_scored_but_can_be_echoed(server):
    assert "enable_prefix_caching" in refusal(complete(server, "org/m", echo=True, logprobs=1))["message"]
    assert complete(server, "org/m", echo=True, max_tokens=0).json()["choices"][0]["text"] == "Red"


def test_a_language_model_tokenizes_and_takes_no_tensors(server):
    tokens = server.http.post("/v3/tokenize", json={"model": "gguf", "text": "<|im_start|>user"}).json()["tokens"]
    assert tokens == answers_of_transformers()["Which wine is red?"]["prompt"][:5]
    assert "/v1/chat/completions" in server.http.post("/v2/models/small/infer", json={"inputs": []}).json()["error"]
    embeddings = server.http.post("/v1/embeddings", json={"model": "small", "input": "x"})
    assert "serves text_generation" in refusal(embeddings)["message"]
