"""Chat templates with the habits that real ones have, and a way to make prompts with them and a real tokenizer."""

import asyncio
import json
from functools import cache

from corkage.api.openai.conversations import _message
from corkage.api.openai.text_schemas import ChatMessage
from corkage.config.model_settings import ModelSettings
from corkage.runtime.byte_budget import UNCOUNTED
from corkage.tasks.language.chats.rendering import Chat, Chats
from corkage.tasks.language.chats.style import Tool
from corkage.tasks.language.constraints.grammar import ToolUse
from corkage.tasks.language.prompts import PromptMaker
from corkage.tasks.language.recipe import LanguageRecipe
from harness.generative import tiny

SPECIAL = ("<s>", "<|user|>", "<|system|>", "<|assistant|>", "<|tool|>", "<|end|>", "<image>")
# A tokenizer such as Qwen's has these as added tokens, and does not call them special.
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<|fill|>")
ORDINARY = ("<table>", "\n\n\n", "Riesling")
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

# It knows tools, finds reasoning in a content, and prints that only after the user's last message.
REASONING = (
    "{% set ns = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}{% endfor %}"
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Use <tool_call>.<|im_end|>{% endif %}"
    "{% for m in messages %}{% set pieces = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}"
    "{% set thought = m.reasoning_content or (pieces[0].replace('<think>', '') if pieces[1:] else '') %}"
    "{{ '<|im_start|>' + m.role + (m.name or '') + '\\n' }}"
    "{% if thought and loop.index > ns.asked %}<think>{{ thought }}</think>{% endif %}"
    "{{ '<tool_response>' ~ m.tool_call_id ~ m.content ~ '</tool_response>' if m.role == 'tool' else pieces[-1] }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}" + OPENING
)
# It joins its tokens from pieces, and edits and joins what a request gives in every way that could make a token.
EDITING = (
    "{{ bos_token }}{{ preface }}{% for tool in tools or [] %}{{ tool.function.name }}"
    "{% for key, value in tool.function.parameters.items() %}{{ '<' ~ key ~ '>' ~ value }}{% endfor %}"
    "{{ tool.function.description | lower }}{% endfor %}"
    "{% for m in messages %}{% if loop.first or m.role != loop.previtem.role %}{{ '<|' + m.role + '|>' }}{% endif %}"
    "{% for part in m.content %}{{ (part.text or '').replace('/quiet', '') | trim }}{% endfor %}"
    "{% for call in m.tool_calls %}{{ call.function.name ~ call.function.arguments }}{% endfor %}"
    "{% endfor %}{{ '<|{}|>'.format('assistant') }}"
)
# It knows no tools, and passes over every role but three.
THREE_ROLES = (
    "{# A developer wrote this. #}{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + OPENING
)
# It prints only a leading system message and a turn's first call, and refuses text beside reasoning.
FIRST_ONLY = (
    "{% if messages[0].role in ('system', 'developer') %}[{{ messages[0].role }}]{{ messages[0].content }}{% endif %}"
    "{% for tool in tools or [] %}[has]{{ tool.function.name }}{% endfor %}{% for m in messages %}"
    "{% if m.tool_calls %}{{ raise_exception('Not both.') if m.thinking and m.content }}"
    "[thinks]{{ m.thinking or m.content }}<tool_call>{{ m.tool_calls[0].function | tojson }}</tool_call>"
    "{% elif m.role not in ('system', 'developer') %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
)
# It writes an image's placeholder itself, and a space only before a text.
WITH_IMAGES = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ ' ' if m.content[0].type == 'text' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>"
    "{% endfor %}" + OPENING
)


def with_template(model, folder, template):
    """A copy of a tiny model."""
    (tiny(model, folder) / "chat_template.jinja").write_text(template)
    return folder


@cache
def tokenizer_json(markers=MARKERS):
    """The tiny language model's tokenizer, with more added tokens."""
    document = json.loads((tiny("language") / "tokenizer.json").read_text())
    for spelling in (*SPECIAL, *markers, *ORDINARY):
        last = document["added_tokens"][-1]
        document["added_tokens"].append(
            last | {"id": last["id"] + 1, "content": spelling, "special": spelling in SPECIAL}
        )
    return json.dumps(document)


class Prompter:
    """What a language model does with a chat before its engine gets it."""

    def __init__(self, template, tool_template=None, markers=MARKERS, context=2**16):
        recipe = LanguageRecipe(tokenizer_json(markers), template, {"bos_token": "<s>"}, None, None)
        recipe.tool_template, self._prompts = tool_template, PromptMaker(recipe, context)
        self.chats = Chats(recipe, ModelSettings(name="m"), self._prompts)

    async def read(self, messages, functions=(), room_to_make=None, **variables):
        urls, tools = [], [Tool(each["name"], each) for each in functions]
        read = [_message(ChatMessage.model_validate(each), urls) for each in messages]
        chat = Chat(read, urls or None, tools, ToolUse(), variables, "messages", room_to_make)
        return (await self.chats.read(chat, UNCOUNTED))[0]

    def prompt(self, *arguments, **variables):
        return asyncio.run(self.read(*arguments, **variables))

    def text(self, *arguments, **variables):
        return self.prompt(*arguments, **variables).text

    def added_tokens(self, prompt):
        """The spelling of each token of the prompt that is not one of the 257 that bytes are written with."""
        return [self._prompts.vocabulary[each].decode() for each in prompt.ids if each > 256]

    def decoded(self, prompt):
        return self._prompts.vocabulary.text_of(prompt.ids.tolist())


def says(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def calls(*names, arguments="{}", **fields):
    made = [{"id": name, "type": "function", "function": {"name": name, "arguments": arguments}} for name in names]
    return says("assistant", tool_calls=made, **fields)


def result(name, content):
    return says("tool", content, tool_call_id=name)


def texts(*each):
    return [{"type": "text", "text": text} for text in each]
