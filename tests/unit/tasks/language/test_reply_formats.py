import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corkage.tasks.language.replies.formats import TOOL_FORMATS, ReplyFormat, ReplyParser
from corkage.tasks.language.replies.parts import ToolCall
from corkage.tasks.language.replies.stop_strings import StopStrings

CALL = '{"name": "f", "arguments": {"x": "</tool_call> } \\" é"}}'
ARGUMENTS = {"x": '</tool_call> } " é'}
FRAGMENTS = [
    *(marker for each in TOOL_FORMATS.values() for marker in each.markers),
    *("<think>", "</think>", CALL, '{"name": "g"}', '{"name": "other"}', "{}", " to=functions.f", "analysis", "final"),
    *'{}[]"\\,;<|> \n\ta🍷',
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
formats = st.builds(
    ReplyFormat, st.sampled_from([None, *TOOL_FORMATS.values()]), st.just({"f", "g"}), st.booleans(), st.booleans()
)


def parsed(reply_format, pieces):
    """The parts, with the pieces of each text joined."""
    parser = ReplyParser(reply_format)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.feed("", is_last=True)
    joined = []
    for kind, group in groupby(parts, lambda part: "call" if isinstance(part, ToolCall) else part.kind):
        if kind == "call":
            joined += [(call.name, json.loads(call.arguments)) for call in group]
        else:
            joined.append((kind, "".join(part.text for part in group)))
    return joined


def cut(text, data):
    places = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    return [text[start:end] for start, end in pairwise([0, *places, len(text)])]


@settings(max_examples=1500)
@given(formats, texts, st.data())
def test_any_split_of_a_reply_gives_the_same_parts(reply_format, text, data):
    assert parsed(reply_format, cut(text, data)) == parsed(reply_format, text) == parsed(reply_format, [text])


@given(
    st.sampled_from(list(TOOL_FORMATS.values())),
    st.lists(
        st.dictionaries(st.text(), st.text() | st.integers() | st.lists(st.none()), max_size=3), min_size=1, max_size=3
    ),
    st.data(),
)
def test_a_parser_reads_the_calls_that_its_grammar_writes(tool_format, many, data):
    many = many if tool_format.separator else many[:1]
    calls = [
        tool_format.begin % "f" + json.dumps(arguments, ensure_ascii=False) + tool_format.end for arguments in many
    ]
    text = tool_format.opening + (tool_format.separator or "").join(calls) + tool_format.closing
    assert parsed(ReplyFormat(tool_format, {"f"}), cut(text, data)) == [("f", arguments) for arguments in many]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "hermes3",
            f"Yes. <tool_call>{CALL}</tool_call>\nDone. ",
            [("content", "Yes."), ("f", ARGUMENTS), ("content", "Done. ")],
        ),
        ("hermes3", f"<tool_call>\n{CALL}", [("f", ARGUMENTS)]),
        ("hermes3", '<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', [("f", {"x": 1})]),
        ("llama3", f'<|python_tag|>{CALL}; {{"name": "g", "parameters": {{}}}}', [("f", ARGUMENTS), ("g", {})]),
        (
            "mistral",
            f'Well.[TOOL_CALLS] [{CALL}, {{"name": "g"}}]',
            [("content", "Well."), ("f", ARGUMENTS), ("g", {})],
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant to=functions.g<|channel|>commentary<|message|>{}",
            [("reasoning", "Hm."), ("g", {})],
        ),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin", [("reasoning", "Hm.")]),
    ],
)
def test_calls_as_models_write_them(name, text, expected):
    assert parsed(ReplyFormat(TOOL_FORMATS[name], {"f", "g"}), text) == expected


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        " Use {braces} and <tags> ",
        '{"name": "Ada", "parameters": {}}',
        '<tool_call>{"name": "other"}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": 1',
        '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
        '<tool_call>{"name": ["f"]}</tool_call>',
        '[TOOL_CALLS][{"name": "f", "arguments": [1]}]',
    ],
)
def test_what_is_no_call_stays_content(name, text):
    assert parsed(ReplyFormat(TOOL_FORMATS[name], {"f"}), text) == [("content", text)]


@pytest.mark.parametrize(
    ("text", "is_thinking", "expected"),
    [
        ("\n<think>\n\n</think>\n\nYes.", False, [("content", "Yes.")]),
        ("Hm.\n</think>\nYes.", True, [("reasoning", "Hm."), ("content", "Yes.")]),
        ("<think>Hm, </thi", False, [("reasoning", "Hm, </thi")]),
        ("Write <think> first.", False, [("content", "Write <think> first.")]),
    ],
)
def test_reasoning_comes_only_first(text, is_thinking, expected):
    assert parsed(ReplyFormat(may_think=True, is_thinking=is_thinking), text) == expected


@settings(max_examples=500)
@given(st.lists(st.text("abc", max_size=4), max_size=3), st.text("abc", max_size=16), st.booleans(), st.data())
def test_any_split_of_a_text_stops_at_the_same_place(stops, text, keeps_stop, data):
    expected = text
    for end in range(len(text), 0, -1):
        if ending := [len(stop) for stop in stops if stop and text[:end].endswith(stop)]:
            expected = text[: end if keeps_stop else end - max(ending)]
    matcher, given_out = StopStrings(stops, keeps_stop=keeps_stop), ""
    for piece in [*cut(text, data), None]:
        if not matcher.has_stopped:
            given_out += matcher.feed(piece or "", is_last=piece is None)
    assert given_out == expected
