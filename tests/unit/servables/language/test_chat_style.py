import pytest

from corkage.config.model_settings import ModelSettings
from corkage.errors import InvalidField
from corkage.servables.generation.language.chat_style import ChatStyle, Tool
from corkage.servables.generation.language.chat_template import ChatTemplate

QUESTION = [{"role": "user", "content": "Why <b>?"}]


def style_of(source):
    return ChatStyle(ChatTemplate({"default": source}, {"bos_token": "<s>"}), ModelSettings(name="m"))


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
    style = style_of(writing_calls(call))
    assert (style.tool_parser, style.reasoning_parser) == (tool_parser, reasoning_parser)


def test_json_is_written_as_transformers_writes_it():
    prompt = style_of(writing_calls("")).prompt(QUESTION, [Tool("f", {"name": "f", "description": "<é>"})], {}, 1000)
    assert prompt.startswith('[{"type": "function", "function": {"name": "f", "description": "<é>", "parameters"')


def test_a_template_without_tools_gets_them_in_the_first_message():
    style = style_of(
        "{{ bos_token }}{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    )
    prompt = style.prompt(QUESTION, [Tool("f", {"name": "f"})], {}, 1000)
    assert prompt.startswith('<s>You can call these functions:\n{"name": "f"}\n')
    assert prompt.endswith("</tool_call>\n\nWhy <b>?")


def test_a_template_that_reads_only_parts_is_given_parts():
    source = "{% for m in messages %}{{ m.content | selectattr('text') | map(attribute='text') | join }}{% endfor %}"
    assert style_of(source).prompt(QUESTION, [], {}, 1000) == "Why <b>?"


def test_a_templates_own_refusal_reaches_the_client_and_its_output_is_bounded():
    style = style_of(
        "{{ raise_exception('No system role.') if messages[0].role == 'system' }}{{ messages[0].content }}"
        "{% for _ in range(times or 0) %}{% for _ in range(times) %}x{% endfor %}{% endfor %}"
    )
    with pytest.raises(InvalidField, match="No system role"):
        style.prompt([{"role": "developer", "content": "x"}], [], {}, 1000)
    assert len(style.prompt(QUESTION, [], {"times": 100_000}, 1000)) == 1001
