"""A grammar may allow too much, and never too little. The xgrammar within openvino-genai says what each allows."""

import asyncio
import json
from itertools import compress, cycle, product
from random import Random

import jsonschema_rs
import pytest

from corkage.tasks.genai.grammars import GrammarPace
from corkage.tasks.language.chats.style import Tool
from corkage.tasks.language.constraints import checks
from corkage.tasks.language.constraints.checker import Checker
from corkage.tasks.language.constraints.grammar import Constraint, Framing, ToolUse
from corkage.tasks.language.constraints.shape import Shape
from corkage.tasks.language.replies.formats import HARMONY, TOOL_FORMATS, ReplyFormat
from harness.generative import tiny
from harness.random_schemas import pattern_with_match, schema_with_value, spelled
from harness.scripted_model import ScriptedModel
from harness.searches import tries

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PLACE = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}, "city": STRING}, "required": ["city"]}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))
# A vocabulary of about 150,000 tokens has this much text.
LARGE_VOCABULARY = [
    600_000 if byte == 32 else 15_000 if chr(byte).islower() and byte < 128 else 500 for byte in range(256)
]


@pytest.fixture(scope="module")
def model():
    return ScriptedModel(tiny("language"))


def grammar_of(model, schema, share=1):
    return checks.grammar_of_schemas([("", json.dumps(schema), True)], Framing(), model.token_bytes, share)


@pytest.mark.parametrize("seed", range(3))
def test_the_grammar_of_a_random_schema_allows_its_valid_value(model, seed):
    random = Random(seed)
    for _ in range(tries(100)):
        schema, value = schema_with_value(random)
        checks.compare("JSONSchema", json.dumps(schema), text := spelled(random, value))
        # A small share of the time makes parts of the grammar take their looser forms.
        share = random.choice([1, 1, 1, 0.03, 0.01, 0])
        assert model.can_write(grammar_of(model, schema, share), text), (schema, text, share)


def test_the_grammar_of_a_random_pattern_allows_its_match(model):
    random = Random(0)
    for _ in range(tries(150)):
        source, sample = pattern_with_match(random)
        checks.compare("Regex", source, text := sample())
        grammar = checks.grammar_of_pattern(source, model.token_bytes, random.choice([1, 1, 0.003]))
        assert model.can_write(grammar, text), (source, text)


def test_a_range_of_characters_is_followed_exactly(model):
    random = Random(0)
    for _ in range(tries(40)):
        low, high = sorted(random.randint(0xA0, most) for most in random.choices([0x900, 0xD7FF, 0x10FFFE], k=2))
        codes = {low - 1, low, high, high + 1, *(random.randint(low, high) for _ in range(6))}
        if not any(0xD800 <= code <= 0xDFFF for code in codes):
            grammar = checks.grammar_of_pattern(f"[{chr(low)}-{chr(high)}]", model.token_bytes, 1)
            assert {code for code in codes if model.can_write(grammar, chr(code))} == codes - {low - 1, high + 1}


def test_no_character_is_taken_for_the_notation(model):
    random, alphabet = Random(0), [*map(chr, range(0x110)), *'^-]\\"0a\0\x1fé' * 10]

    def grammar(template, text):
        source = template % "".join(f"\\u{ord(each):04x}" for each in text)
        return checks.grammar_of_pattern(source, model.token_bytes, 1)

    for _ in range(tries(100)):
        text, stranger = "".join(random.choices(alphabet, k=random.randint(1, 6))), random.choice(alphabet)
        assert model.can_write(grammar("%s", text), text), text
        assert model.can_write(grammar("[%s]+", text), text), text
        assert model.can_write(grammar("[^%s]", text), stranger) == (stranger not in text), (text, stranger)


def test_bounds_on_an_integer_are_followed_exactly(model):
    random = Random(0)
    for _ in range(15):
        low, high = sorted(random.randint(-size, size) for size in random.choices([3, 30, 3000], k=2))
        grammar = grammar_of(model, INTEGER | {"minimum": low, "maximum": high})
        for value in {0, low - 1, low, (low + high) // 2, high, high + 1, high * 10, -low}:
            assert model.can_write(grammar, str(value)) == (low <= value <= high), (low, high, value)


@pytest.mark.parametrize(
    ("schema", "valid", "kept_out"),
    [
        ({"type": "number", "minimum": 0}, ["0.75", "5e-05"], ["-1", '"1"']),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.25"], ["-0.25"]),
        ({"type": "number", "minimum": -180, "maximum": 180}, ["-0.12", "179.1234567"], ["01"]),
        ({"type": "number", "maximum": 10}, ["-0.5"], ["1."]),
        (INTEGER | {"minimum": -5}, ["-5", "9" * 40], ["-6", "-\t5", "1.5"]),
        (STRING | {"pattern": "^https://"}, ['"https://example.org/a"', r'"https://\u00e9\/"'], ['"http://a"']),
        (STRING | {"pattern": "@"}, ['"a@b"'], ['"ab"']),
        (STRING | {"pattern": r"\.pdf$"}, [r'"a\n.pdf.pdf"'], ['"a.pdfx"']),
        (STRING | {"pattern": "^a.b$"}, [r'"a\"b"'], ['"a"b"', '"a\tb"']),
        (STRING | {"pattern": "(?i)^yes$"}, ['"YES"'], ["1"]),
        (STRING | {"pattern": r"^(a|b)\1\b"}, ['"bb c"'], ['"cc"']),
        (STRING | {"minLength": 1, "maxLength": 8}, [r'"say \"hi\""', r'"a\nb"'], ['""', '"123456789"']),
        (STRING | {"format": "date"}, ['"2024-02-29"'], ['"2024-13-01"']),
        (STRING | {"format": "time"}, ['"23:59:60Z"', '"08:00:00+23:59"'], ['"08:00:61Z"', '"08:00:00+24:00"']),
        (STRING | {"format": "ipv4"}, ['"0.99.199.255"', '"249.10.1.100"'], ['"1.1.1.256"', '"01.1.1.1"']),
        (STRING, [r'"\ud83c\udf77\u003c"'], [r'"\x"', '"\n"']),
        (
            PLACE | {"additionalProperties": True},
            ['{"unit":"C","city":""}', '{"city":"","unit":"C"}', '{"city":"","units":1,"u":2,"é":3}'],
            ["{}", '{"city":"","unit":"K"}', '{"city":"","city":""}', '{"unit":"C","city":"","unit":"C"}'],
        ),
        (PLACE, ['{\n  "city": ""\n}'], ['{"city":"","u":1}', '{  "city":""}']),
        ({"type": "object", "required": ["a"], "additionalProperties": INTEGER}, ['{"a":1,"b":2}'], ['{"a":""}']),
        (
            {"type": "object", "properties": dict.fromkeys("abcdefghij", INTEGER), "required": ["c"]},
            ['{"c":1}', '{"a":1,"c":1,"j":1}'],
            ['{"a":1}', '{"c":1,"d":1,"d":1}', '{"c":1,"j":""}'],
        ),
        ({"allOf": [PLACE, {"required": ["unit"]}]}, ['{"unit":"F","city":""}'], ['{"city":""}']),
        ({"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2}, ["[1]", "[1, 2]"], ["[]", "[1,2,3]"]),
        ({"type": "array", "items": INTEGER, "minItems": 70, "maxItems": 80}, [str([1] * 75)], ["[1]"]),
        ({"type": "array", "items": {"$ref": "#"}}, ["[[],[[]]]"], ["[[1]]"]),
        ({"type": "string", "enum": [1, "1"]}, ['"1"'], ["1"]),
        ({"enum": ["décembre"]}, ['"décembre"'], ['"d"']),
        ({"const": 2.0}, ["2", "2.0"], ["3"]),
        (DRAFT_7 | {"items": [INTEGER], "additionalItems": STRING}, ['[1,""]', "7"], ["[1,1]"]),
        (DRAFT_7 | {"prefixItems": [STRING], "items": INTEGER}, ["[1]"], ['[""]']),
        (DRAFT_7 | STRING | {"$ref": "#/definitions/a", "definitions": {"a": INTEGER}}, ["1"], ['""']),
        (DRAFT_4 | INTEGER | {"minimum": 0, "exclusiveMinimum": False, "const": 5}, ["0"], ["-1"]),
        (
            {"items": {"$id": "urn:x:b", "$ref": "#/$defs/a", "$defs": {"a": INTEGER}}, "$defs": {"a": STRING}},
            ["[1]"],
            ["[1"],
        ),
    ],
)
def test_a_grammar_steers_as_far_as_that_is_safe(model, schema, valid, kept_out):
    grammar = grammar_of(model, schema)
    for text in valid:
        checks.compare("JSONSchema", json.dumps(schema), text)
    assert [text for text in valid + kept_out if model.can_write(grammar, text)] == valid


def test_durations_are_followed_exactly(model):
    schema = STRING | {"format": "duration"}
    grammar, validator = grammar_of(model, schema), jsonschema_rs.validator_for(schema, validate_formats=True)
    pieces = ["1Y", "2M", "3W", "40D", "T", "5H", "6M", "7S", "8"]
    for kept in product((False, True), repeat=len(pieces)):
        text = "P" + "".join(compress(pieces, kept))
        assert model.can_write(grammar, f'"{text}"') == validator.is_valid(text), text


def test_the_library_takes_every_shape_of_reply(model):
    """A grammar that it refused would fail every running answer."""
    tool, checker = Tool("f", {"parameters": PLACE}), Checker([])

    async def try_all():
        for calls, thinking, is_forced, several, content in product(
            TOOL_FORMATS.values(), range(3), (False, True), (False, True), (None, Constraint.of_schema(INTEGER))
        ):
            reply = ReplyFormat(calls, ["f"], may_think=thinking > 0, is_thinking=thinking > 1)
            shape = Shape(checker, reply, ToolUse([tool], is_forced, several), content, guides_calls=True)
            grammar, call = await shape.grammar(), calls.begin % "f" + '{"city": ""}' + calls.end
            twice = [calls.separator.join([call] * 2)] if several and calls.separator else []
            answers = [calls.opening + each + calls.closing for each in (call, *twice)]
            if content and not is_forced:
                answers.append("<|channel|>final<|message|>7" if calls is HARMONY else "7")
            thoughts = [[""], ["", "<think>a < b</think>\n\n"], ["a < b</think>"]][thinking]
            if calls is HARMONY and not reply.is_thinking:
                thoughts = ["", "<|channel|>analysis<|message|>a < b<|end|><|start|>assistant"]
            for thought, answer in zip(cycle(reversed(thoughts)), answers):
                assert model.can_write(grammar, thought + answer), (grammar, thought + answer)
            assert not model.can_write(grammar, thoughts[0] + answers[0].replace('""', "1"))
        await checker.close()

    asyncio.run(try_all())


def test_a_count_that_would_take_long_to_compile_is_left_to_the_check(model):
    short, long = (checks.grammar_of_pattern(f"[a-z ]{{0,{most}}}", LARGE_VOCABULARY, 1) for most in (4, 200))
    assert [model.can_write(short, text) for text in ("abcd", "abcde")] == [True, False]
    assert [model.can_write(long, text) for text in ("a" * 201, "A")] == [True, False]
    with pytest.raises(ValueError, match="does not match"):
        checks.compare("Regex", "[a-z ]{0,200}", "a" * 201)


def test_huge_lengths_do_not_use_up_the_time_for_writing(model):
    schema = {"properties": {f"p{number}": STRING | {"maxLength": 65_535 + number} for number in range(30)}}

    async def write():
        checker = Checker([])
        try:
            return await checker.grammar(
                "grammar_of_schemas", [("", json.dumps(schema), True)], ("", None, ""), share=1
            )
        finally:
            await checker.close()

    assert model.can_write(asyncio.run(write()), '{"p7": "a"}')


def test_a_long_constant_costs_more_where_many_tokens_begin_with_its_characters(model):
    def steers(character):
        choices = [("", json.dumps({"type": "string", "const": character * 20_000}), True)]
        return not model.can_write(checks.grammar_of_schemas(choices, Framing(), LARGE_VOCABULARY, 1), '"b"')

    assert [steers("0"), steers(" ")] == [True, False]


@pytest.mark.parametrize(
    ("schema", "text", "complaint"),
    [
        ({"maximum": 1}, "1.00000000000000000001", "greater than"),
        ({"pattern": "^a$"}, r'"a\n"', "does not match"),
        ({"format": "date"}, '"2023-02-29"', "date"),
        ({}, '{"a": 1, "a": 2}', "twice"),
        ({}, "NaN", "not JSON"),
        ({"$ref": "urn:x:elsewhere"}, "1", "cannot lead out"),
    ],
)
def test_the_check_finds_what_a_grammar_lets_through(schema, text, complaint):
    with pytest.raises(ValueError, match=complaint):
        checks.compare("JSONSchema", json.dumps(schema), text)


def test_a_step_begins_one_new_grammar_or_many_known_ones():
    pace, first, second = GrammarPace(), ("EBNF", "a"), ("EBNF", "b" * 150_000)

    def step(*grammars):
        pace.next_step()
        return list(map(pace.admits, grammars))

    assert step(first, second, first, None) == [True, False, False, True]
    assert step(first, first, second, first) == [True, True, True, False]
    assert step(second, second, second) == [True, True, False]


def test_a_large_grammar_counts_as_many_towards_replacing_the_process():
    pace, counts = GrammarPace(), []
    for size in (10, 6_000, 100_000, 100_000):
        pace.next_step()
        pace.admits(("EBNF", "a" * size))
        counts.append(pace.compiled)
    assert counts == [1, 2, 22, 22]
