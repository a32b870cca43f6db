"""What a template is found to do, and that nothing of a chat is left out of its prompt."""

import asyncio
import random

import pytest

from corkage.errors import InvalidField, TooLong
from harness.chat_templates import (
    EDITING,
    FIRST_ONLY,
    REASONING,
    THREE_ROLES,
    WITH_IMAGES,
    Prompter,
    calls,
    result,
    says,
    texts,
)

QUESTION = [says("user", "Why <b>?")]
F = [{"name": "f"}]
NO_SYSTEM = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
IMAGE = {"type": "image_url", "image_url": {"url": "first"}}


def writing_calls(call):
    """A template that lists the tools, and writes a call `c` in the given way."""
    return (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for each in m.tool_calls or [] %}{% set c = each.function %}" + call + "{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


@pytest.mark.parametrize(
    ("call", "tool_parser", "reasoning_parser"),
    [
        ("<tool_call>{{ c | tojson }}</tool_call>", "hermes3", "none"),
        ("<think></think><tool_call>{{ c | tojson }}</tool_call>", "hermes3", "qwen3"),
        ('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}', "llama3", "none"),
        ("[TOOL_CALLS][{{ c | tojson }}]", "mistral", "none"),
        (
            " to=functions.{{ c.name }}<|channel|>commentary<|message|>{{ c.arguments | tojson }}<|call|>",
            "gptoss",
            "gptoss",
        ),
        ("<tool_call><function={{ c.name }}>{{ c.arguments.x }}</function></tool_call>", None, "none"),
        ("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}", None, "none"),
    ],
)
def test_the_parser_is_the_one_that_reads_what_the_template_writes(call, tool_parser, reasoning_parser):
    found = Prompter(writing_calls(call)).chats.describe()
    assert (found["tool_parser"], found["reasoning_parser"]) == (tool_parser, reasoning_parser)


def test_json_is_written_as_transformers_writes_it():
    prompt = Prompter(writing_calls("")).text(QUESTION, [{"name": "f", "description": "<é>"}])
    assert prompt.startswith('[{"type": "function", "function": {"name": "f", "description": "<é>", "parameters"')


def test_a_template_without_tools_gets_them_in_the_first_message():
    source = "{{ bos_token }}{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    prompt = Prompter(source).text(QUESTION, F)
    assert prompt.startswith('<s>You can call these functions:\n{"name": "f"}\n')
    assert prompt.endswith("</tool_call>\n\nWhy <b>?")


def test_a_template_for_tools_writes_only_the_chats_that_have_some():
    prompter = Prompter(THREE_ROLES, FIRST_ONLY)
    assert prompter.text(QUESTION, F) == "[has]f[user]Why <b>?"
    history = prompter.text([*QUESTION, calls("f"), result("f", "Noon")])
    assert '{"name": "f", "arguments": {}}' in history
    assert "<|im_start|>user\n<tool_response>\nNoon\n</tool_response>" in history


def test_a_template_that_reads_only_parts_is_given_parts():
    source = "{% for m in messages %}{{ m.content | selectattr('text') | map(attribute='text') | join }}{% endfor %}"
    assert Prompter(source).text(QUESTION) == "Why <b>?"


def test_parts_are_joined_as_the_template_joins_them_and_else_by_lines():
    shown, told = [says("user", [IMAGE, *texts("What?")])], [says("user", [*texts("A", "B"), IMAGE])]
    assert "user:<ov_genai_image_0>What?<|im_end|>" in Prompter(WITH_IMAGES).text(shown)
    assert "user: AB<ov_genai_image_0><|im_end|>" in Prompter(WITH_IMAGES).text(told)
    assert "user\nA\nB\n<ov_genai_image_0><|im_end|>" in Prompter(THREE_ROLES).text(told)


def test_images_keep_their_places_when_a_message_is_moved():
    second = {"type": "image_url", "image_url": {"url": "second"}}
    prompt = Prompter(FIRST_ONLY).prompt([says("user", [IMAGE]), says("system", [second, *texts("Be brief.")])])
    assert prompt.text == "[system]<ov_genai_image_0>\nBe brief.[user]<ov_genai_image_1>"
    assert prompt.images == ["second", "first"]


def test_a_templates_own_refusal_reaches_the_client_and_its_work_is_bounded():
    prompter = Prompter(
        "{{ raise_exception('No <s> role.') if messages[0].role == 'system' }}{{ messages[0].content }}"
        "{% for _ in range(times or 0) %}{% for _ in range(times) %}{{ each }}{% endfor %}{% endfor %}",
        context=100,
    )
    with pytest.raises(InvalidField, match="No <s> role"):
        prompter.text([says("developer", "x")])
    with pytest.raises(TooLong, match="at most 1600 characters"):
        prompter.text(QUESTION, times=100_000, each="x")
    silent = Prompter(
        "{{ messages[0].content }}{% for _ in range(n or 0) %}{% for _ in range(n) %}{% endfor %}{% endfor %}"
    )
    with pytest.raises(InvalidField, match="passes"):
        silent.text(QUESTION, n=100_000)


@pytest.mark.parametrize("attempt", ["messages.append(1)", "messages[0].update(a=1)", "messages[0].__class__.__mro__"])
def test_a_template_stays_in_the_sandbox(attempt):
    prompter = Prompter("{{ messages[0].content }}{% if escape %}{{ " + attempt + " }}{% endif %}")
    for _ in range(2):
        with pytest.raises(InvalidField, match="unsafe"):
            prompter.text(QUESTION, escape=True)


def test_a_developer_is_the_system_unless_the_template_prints_that_role():
    chat = [says("developer", "Be brief."), *QUESTION]
    assert Prompter(THREE_ROLES).text(chat).startswith("<|im_start|>system\nBe brief.")
    assert Prompter(FIRST_ONLY).text(chat).startswith("[developer]Be brief.")
    refusing = "{{ raise_exception('No.') if messages[0].role == 'developer' }}" + THREE_ROLES
    assert Prompter(refusing).text(chat).startswith("<|im_start|>system\nBe brief.")


def test_instructions_that_a_template_would_drop_are_carried_over():
    chat = [says("system", "A"), says("user", "B"), says("assistant", "C"), says("system", "D"), says("user", "E")]
    assert Prompter(FIRST_ONLY).text(chat) == "[system]A\n\nD[user]B[assistant]C[user]E"
    assert Prompter(NO_SYSTEM).text(chat) == "[user]A\n\nB[assistant]C[user]D\n\nE"


def test_a_dropped_message_is_noticed_although_another_has_the_same_text():
    assert Prompter(NO_SYSTEM).text([says("system", "Hi"), says("user", "Hi")]) == "[user]Hi\n\nHi"


def test_calls_that_a_template_would_drop_are_carried_over():
    chat = [*QUESTION, calls("f", "g"), result("g", "G"), result("f", "F")]
    call = '[thinks]<tool_call>{"name": "%s", "arguments": {}}</tool_call>'
    assert Prompter(FIRST_ONLY).text(chat, F) == f"[has]f[user]Why <b>?{call % 'g'}[tool]G{call % 'f'}[tool]F"
    assert '<tool_call>\n{"name": "g", "arguments": {}}' in Prompter(writing_calls("")).text(chat, F)


def test_what_cannot_be_carried_over_is_refused_by_name():
    with pytest.raises(InvalidField, match="leaves out message 1, whose role is user"):
        Prompter("{{ messages[-1].content }}").text([*QUESTION, says("user", "And?")])
    one_tool = writing_calls("[TOOL_CALLS][{{ c | tojson }}]").replace("tools | tojson", "(tools or [0])[0]")
    with pytest.raises(InvalidField, match=r"Invalid tools - .* leaves out the tool 'g'"):
        Prompter(one_tool).text(QUESTION, [*F, {"name": "g"}])
    with pytest.raises(InvalidField, match="leaves out an image"):
        Prompter("{{ messages[-1].content }}").text([says("user", [IMAGE]), *QUESTION])


@pytest.mark.parametrize(
    "template", [REASONING, EDITING, THREE_ROLES, FIRST_ONLY, WITH_IMAGES, NO_SYSTEM], ids=range(6)
)
def test_every_message_and_tool_of_any_chat_is_in_its_prompt(template):
    prompter, rng = Prompter(template), random.Random(0)
    for _ in range(60):
        words = (f"word{number}." for number in range(100))
        chat, functions = [], [{"name": next(words)} for _ in range(rng.randrange(3))]
        for role in rng.choices(["system", "developer", "user", "assistant", "calls"], k=rng.randint(1, 6)):
            if role == "calls":
                ids = [f"call{len(chat)}-{number}." for number in range(rng.randint(1, 3))]
                chat += calls(*ids), *(result(each, next(words)) for each in ids)
            else:
                chat.append(says(role, texts(*(next(words) for _ in range(rng.randint(1, 2))))))
        prompt, used = prompter.text(chat, functions), int(next(words)[4:-1])
        assert all(prompt.count(f"word{number}.") == 1 for number in range(used)), prompt
        assert all(call["id"] in prompt for each in chat for call in each.get("tool_calls", ())), prompt


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_under_any_name_reaches_a_template_that_reads_any_other(name):
    chat = [*QUESTION, calls("f", **{name: "Look it up."}), result("f", "Noon")]
    assert "<think>Look it up.</think>" in Prompter(REASONING).text(chat, F)
    assert "[thinks]Look it up." in Prompter(FIRST_ONLY).text(chat, F)
    chat[1]["content"] = "A moment."
    assert "[thinks]Look it up.\n\nA moment." in Prompter(FIRST_ONLY).text(chat, F)


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions():
    prompter = Prompter(FIRST_ONLY, context=100)
    turns = [says(role, f"{number}") for number in range(10, 40) for role in ("user", "assistant")]
    chat = [says("system", "Be brief."), *turns, says("user", "Last")]
    assert prompter.text(chat, room_to_make=1) == "[system]Be brief." + "".join(
        f"[user]{number}[assistant]{number}" for number in (37, 38, 39)
    ) + "[user]Last"  # fmt: skip
    assert prompter.text(chat, room_to_make=1000).startswith("[system]Be brief.[user]38")
    assert prompter.text(chat[:4], room_to_make=1) == prompter.text(chat[:4])
    with pytest.raises(TooLong):
        prompter.text([*chat, says("user", "x" * 90)], room_to_make=1)


def test_truncation_keeps_the_question_of_a_long_tool_loop_and_each_call_with_its_result():
    rounds = [each for number in range(30) for each in (calls(f"f{number}"), result(f"f{number}", f"R{number}"))]
    call = '[thinks]<tool_call>{"name": "f29", "arguments": {}}</tool_call>'
    prompt = Prompter(FIRST_ONLY, context=100).text([*QUESTION, *rounds], room_to_make=1)
    assert prompt == f"[user]Why <b>?{call}[tool]R29"


def test_small_chats_are_written_while_costly_ones_are():
    prompter = Prompter(
        "{% for m in messages %}{{ m.content }}{% for each in messages if each.name %}{% endfor %}{% endfor %}"
    )

    async def race():
        costly = [asyncio.create_task(prompter.read(QUESTION * 400)) for _ in range(3)]
        await asyncio.create_task(prompter.read(QUESTION * 70))
        unfinished = sum(not each.done() for each in costly)
        await asyncio.gather(*costly)
        return unfinished

    assert asyncio.run(race()) == 3
