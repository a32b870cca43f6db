"""Tool calls, reasoning, structured output, and the Responses API, which has all three."""

import json
from typing import Literal

import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from harness.generative import (
    CLOCK,
    WEATHER,
    asking,
    chat,
    client_of,
    content,
    events,
    exactly,
    language,
    refusal,
    reply,
    schema_format,
    serving,
)

TWO_CALLS = (
    'I will look.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
THOUGHT = "<think>\nIs 1 < 2?\n</think>\n\nYes."


class Glass(BaseModel, extra="forbid"):
    colour: Literal["red", "white"]


class Order(BaseModel, extra="forbid"):
    glass: Glass
    size: Literal[1, 2] | None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {name: language(tool_parser=name) for name in ("llama3", "mistral", "gptoss")}
    models |= {"m": language(), "thinker": language(reasoning_parser="qwen3")}
    with serving(tmp_path_factory.mktemp("tools"), models) as started:
        yield started


def both_ways(server, model, text=None, **fields):
    """The choice as OpenAI's client has it, from a whole reply and from a stream."""
    completions, request = client_of(server).chat.completions, {"model": model, "messages": asking(), "temperature": 0}
    request |= {"max_tokens": 500, "extra_body": {"response_format": text and exactly(text)}} | fields
    with completions.stream(**request) as stream:
        return [completions.create(**request).choices[0], stream.get_final_completion().choices[0]]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_two_calls_follow_the_content(server):
    for choice in both_ways(server, "m", TWO_CALLS, tools=[WEATHER, CLOCK]):
        assert (choice.message.content, choice.finish_reason) == ("I will look.", "tool_calls")
        assert calls_of(choice) == [("weather", {"city": "Köln"}), ("clock", {})]
        assert len({(call.id, call.type) for call in choice.message.tool_calls}) == 2


def test_only_the_first_call_is_made_if_several_are_forbidden(server):
    for choice in both_ways(server, "m", TWO_CALLS, tools=[WEATHER, CLOCK], parallel_tool_calls=False):
        assert (calls_of(choice), choice.finish_reason) == ([("weather", {"city": "Köln"})], "tool_calls")


def test_a_call_stays_text_unless_its_tool_may_be_called(server):
    for fields in ({}, {"tools": [WEATHER, CLOCK], "tool_choice": "none"}):
        for choice in both_ways(server, "m", TWO_CALLS, **fields):
            assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
                TWO_CALLS,
                None,
                "stop",
            )


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("llama3", '{"name": "weather", "parameters": {"city": "Porto"}}'),
        ("mistral", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Porto"}}]'),
        ("gptoss", '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Porto"}'),
    ],
)
def test_each_parser_reads_its_own_calls(server, model, text):
    for choice in both_ways(server, model, text, tools=[WEATHER]):
        assert (choice.message.content, calls_of(choice)) == (None, [("weather", {"city": "Porto"})])


@pytest.mark.parametrize("model", ["m", "llama3", "mistral"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_model_that_writes_noise_can_be_made_to_call_a_tool(server, model, choice):
    tools = [WEATHER] if choice == "required" else [CLOCK, WEATHER]
    for made in both_ways(server, model, tools=tools, tool_choice=choice, parallel_tool_calls=False):
        assert calls_of(made) in ([("weather", {"city": "Köln"})], [("weather", {"city": "Porto"})])
        assert (made.message.content, made.finish_reason) == (None, "tool_calls")


@pytest.mark.parametrize("model", ["gptoss", "thinker"])
def test_a_model_that_reasons_either_does_so_first_or_obeys_at_once(server, model):
    outcomes = set()
    for fields in ({"tools": [CLOCK], "tool_choice": "required"}, {"response_format": schema_format({"const": 7})}):
        sampling = {"temperature": 2, "n": 32, "seed": 1, "max_tokens": 120, "parallel_tool_calls": False}
        for choice in reply(server, model, **sampling, **fields)["choices"]:
            message = choice["message"]
            outcomes.add(
                "reasons" if "reasoning" in message else "calls" if "tool_calls" in message else message["content"]
            )
    assert outcomes == {"reasons", "calls", "7"}


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("thinker", THOUGHT),
        ("gptoss", "<|channel|>analysis<|message|>Is 1 < 2?<|end|><|start|>assistant<|channel|>final<|message|>Yes."),
    ],
)
def test_reasoning_is_kept_out_of_the_content(server, model, text):
    for choice in both_ways(server, model, text):
        message = choice.message
        assert (message.content, message.reasoning_content, message.reasoning) == ("Yes.", "Is 1 < 2?", "Is 1 < 2?")


def test_reasoning_that_is_cut_off_is_still_reasoning(server):
    (choice,) = reply(server, "thinker", response_format=exactly(THOUGHT), max_tokens=12)["choices"]
    assert (choice["message"]["content"], choice["message"]["reasoning"]) == ("", "Is 1")


def test_both_clients_get_structured_output(server):
    parsed = client_of(server).chat.completions.parse(model="m", messages=asking(), response_format=Order, seed=0)
    assert isinstance(parsed.choices[0].message.parsed, Order)
    model = ChatOpenAI(model="m", base_url=f"http://{server.rest_address}/v1", api_key="x", seed=0)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Order, method=method).invoke("A glass, please."), Order)


@pytest.mark.parametrize("model", ["m", "llama3", "mistral"])
def test_a_stop_string_does_not_cut_a_call(server, model):
    forced = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    for made in both_ways(server, model, **forced, stop=["\n", "}", "city"]):
        assert (made.message.content, made.finish_reason, calls_of(made)[0][0]) == (None, "tool_calls", "weather")


def test_a_stop_string_ends_only_the_content_of_a_reply_with_tools(server):
    for stop, said, calls in (("\n", "I will look.", 2), ("look.!", "I will look.", 2), ("look", "I will ", 0)):
        for choice in both_ways(server, "m", TWO_CALLS, tools=[WEATHER, CLOCK], stop=stop):
            assert (choice.message.content, len(calls_of(choice))) == (said, calls)


def test_json_that_a_stop_string_cuts_short_is_an_error(server):
    pair = schema_format({"const": [1, 2]})
    assert refusal(chat(server, "m", response_format=pair, stop=","))["param"] == "stop"
    assert json.loads(content(server, "m", response_format=pair, stop=";")) == [1, 2]


@pytest.mark.parametrize("model", ["m", "mistral"])
def test_any_letter_can_be_in_a_tools_name_and_in_a_value(server, model):
    month = {"properties": {"mois": {"const": "décembre 한"}}, "required": ["mois"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "écrire", "parameters": month}}]
    for made in both_ways(server, model, tools=tools, tool_choice="required", parallel_tool_calls=False):
        assert calls_of(made) == [("écrire", {"mois": "décembre 한"})]


def test_a_strict_tool_leaves_the_text_free_and_holds_its_call(server):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    loose = {"type": "function", "function": {"name": "old", "parameters": {"required": True}}}
    assert content(server, "m", tools=[strict, loose], max_tokens=9)
    (choice,) = reply(server, "m", tools=[strict], response_format=schema_format({"const": 7}))["choices"]
    assert choice["message"]["content"] == "7" or choice["message"]["tool_calls"]


def test_an_answer_that_the_grammar_could_not_hold_to_its_schema_is_an_error(server):
    twice = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    assert "non-unique" in refusal(chat(server, "m", response_format=schema_format(twice)))["message"]
    with pytest.raises(openai.APIError, match="non-unique"):
        list(
            client_of(server).chat.completions.create(
                model="m", messages=asking(), response_format=schema_format(twice), stream=True
            )
        )
    forced = {"name": "f", "parameters": {"properties": {"x": twice}, "required": ["x"], "additionalProperties": False}}
    sampling = {"temperature": 2, "seed": 0, "max_tokens": 2000}
    error = refusal(
        chat(server, "m", tools=[{"function": forced}], tool_choice={"function": {"name": "f"}}, **sampling)
    )
    assert (error["param"], "non-unique" in error["message"]) == ("tools", True)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"anyOf": [{"$ref": "#"}]},
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"allOf": [{"$ref": "#/$defs/a"}]}}},
        {"type": "object", "properties": {"x": {"$ref": "#/properties/x"}}},
        {"type": "object", "properties": {"x": {"$ref": "#"}}, "required": ["x"]},
        {"type": "array", "items": {"$ref": "#"}, "minItems": 1},
    ],
)
def test_a_schema_whose_references_never_end_is_refused(server, schema):
    assert "a $ref" in refusal(chat(server, "m", response_format=schema_format(schema), max_tokens=5))["message"]


def test_a_schema_may_contain_itself_where_a_value_can_end(server):
    chain = {"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]}
    for schema, start in ((chain | {"type": "object"}, "{"), ({"type": "array", "items": {"$ref": "#"}}, "[")):
        (choice,) = reply(server, "m", response_format=schema_format(schema), max_tokens=5)["choices"]
        assert choice["message"]["content"].startswith(start)


def test_a_long_bound_on_a_string_is_checked_afterwards(server):
    fitting, unfit = ({"const": "x" * 40, "maxLength": most} for most in (40, 39))
    assert chat(server, "m", response_format=schema_format(fitting)).status_code == 200
    assert "is longer than 39" in refusal(chat(server, "m", response_format=schema_format(unfit)))["message"]


def test_responses_give_items_whole_and_streamed(server):
    flat = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
    request = {"model": "thinker", "input": "Is it warm?", "instructions": "Be brief.", "tools": flat}
    request |= {"tool_choice": {"type": "function", "name": "clock"}, "temperature": 2}
    responses, kinds = client_of(server).responses, set()
    for seed in range(12):
        fields = request | {"max_output_tokens": 80, "extra_body": {"seed": seed}}
        whole, streamed = responses.create(**fields), list(responses.create(**fields, stream=True))
        last = streamed[-1].response
        assert [event.sequence_number for event in streamed] == list(range(len(streamed)))
        assert [streamed[0].type, streamed[-1].type] == ["response.created", f"response.{whole.status}"]
        ids = {"id", "call_id"}
        assert [item.model_dump(exclude=ids) for item in last.output] == [
            item.model_dump(exclude=ids) for item in whole.output
        ]
        assert [event.item for event in streamed if event.type == "response.output_item.done"] == last.output
        assert bool(whole.usage.output_tokens_details.reasoning_tokens) == (whole.output[0].type == "reasoning")
        kinds |= {(item.type, whole.status) for item in whole.output}
    assert kinds >= {("reasoning", "incomplete"), ("function_call", "completed")}


def test_responses_stream_structured_output(server):
    with client_of(server).responses.stream(model="m", input="A glass.", text_format=Order, temperature=0) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        final = stream.get_final_response()
    assert final.output_parsed == Order.model_validate_json(text)
    assert final.status == "completed"


def test_responses_and_chat_make_the_same_prompt_of_a_history(server):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Time?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A moment."}]},
        {"type": "function_call", "call_id": "c", "name": "clock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "Noon"},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *asking("Time?"),
        {"role": "assistant", "content": "A moment.", "tool_calls": [{"id": "c", "function": {"name": "clock"}}]},
        {"role": "tool", "content": "Noon"},
    ]
    options = {"model": "m", "instructions": "Be brief.", "temperature": 0, "max_output_tokens": 9}
    response, of_chat = (
        client_of(server).responses.create(input=items, **options),
        reply(server, "m", messages=messages, max_tokens=9),
    )
    assert response.output_text == of_chat["choices"][0]["message"]["content"]
    assert response.usage.input_tokens == of_chat["usage"]["prompt_tokens"]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_responses_refuse_stored_state_and_report_a_late_failure(server):
    stored = server.http.post("/v1/responses", json={"model": "m", "input": "x", "previous_response_id": "resp_1"})
    assert refusal(stored)["param"] == "previous_response_id"
    impossible = {"type": "json_schema", "schema": {"type": "array", "items": {"const": 1}, "maxItems": 1, "not": {}}}
    request = {"model": "m", "input": "x", "stream": True, "text": {"format": impossible}}
    with server.http.stream("POST", "/v1/responses", json=request) as response:
        *_, last = events(response)
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "invalid_prompt")
