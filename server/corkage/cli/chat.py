"""`corkage chat URL MODEL`"""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Any

from corkage.cli.flags import Parser
from corkage.cli.remote import add_connection_arguments, connect, positive, require_chat
from corkage.errors import printable
from corkage.tools.wording import one_line
from corkage_client import Error
from corkage_client.chat import ChatClient, delta_of

_DESCRIPTION = """\
Talks to a language model. Each line is a message. Ctrl-C ends an answer, and Ctrl-D the chat.
Input that is not a terminal is one message. The answer goes to standard output, and reasoning to standard error."""
_EXAMPLES = """examples:
  corkage chat http://localhost:8000 HuggingFaceTB/SmolLM2-135M-Instruct
  corkage chat http://localhost:8000 qwen --system "Summarise the text." < report.txt"""


def run(arguments: Sequence[str]) -> int:
    parser = Parser("corkage chat", _DESCRIPTION, _EXAMPLES, usage="corkage chat URL MODEL [FLAG ...]")
    add_connection_arguments(parser, timeout=3600)
    parser.add_argument("model", metavar="MODEL", help="The name of the model.")
    parser.add_argument("--system", metavar="TEXT", help="The system message.")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 always picks the likeliest token.")
    parser.add_argument("--max_tokens", type=positive(int), metavar="N", help="For each answer. Default: no limit.")
    given = parser.read(arguments)
    messages = [{"role": "system", "content": given["system"]}] if given["system"] else []
    with asyncio.Runner() as runner:
        client = connect(ChatClient, given)
        try:
            require_chat(client)
            if sys.stdin.isatty():
                _converse(runner, client, given, messages)
            else:
                question = sys.stdin.buffer.read().decode("utf-8-sig", "replace").strip()
                runner.run(_ask(client, given, messages, question))
        finally:
            runner.run(client.close())
    return 0


def _converse(runner: asyncio.Runner, client: ChatClient, given: dict[str, Any], messages: list[Any]) -> None:
    # Importing it gives `input` line editing and a history.
    with suppress(ImportError):
        import readline  # noqa: F401
    while True:
        try:
            question = input("> ").strip()
        except EOFError:
            return print()
        try:
            with suppress(KeyboardInterrupt):
                runner.run(_ask(client, given, messages, question))
        except Error as error:
            print(f"corkage: {one_line(error)}", file=sys.stderr)


async def _ask(client: ChatClient, given: dict[str, Any], messages: list[Any], question: str) -> None:
    """Prints the answer. The question joins the chat with as much of its answer as has come."""
    if not question:
        return
    asked, answer = {"role": "user", "content": question}, ""
    request = {key: given[key] for key in ("model", "temperature", "max_tokens")} | {"messages": [*messages, asked]}
    is_reasoning = False
    try:
        async with aclosing(client.chunks(request, given["timeout"])) as chunks:
            async for chunk in chunks:
                if reasoning := (delta := delta_of(chunk)).get("reasoning_content"):
                    is_reasoning = True
                    print(_shown(reasoning), end="", file=sys.stderr, flush=True)
                if content := delta.get("content"):
                    print("\n\n" * is_reasoning, end="", file=sys.stderr, flush=True)
                    print(_shown(content), end="", flush=True)
                    is_reasoning, answer = False, answer + content
    finally:
        if answer or is_reasoning:
            print()
            messages += asked, {"role": "assistant", "content": answer}


def _shown(text: str) -> str:
    """A model's text must not steer the terminal, while a file gets it as it is."""
    return "\t".join(map(printable, text.split("\t"))) if sys.stdout.isatty() else text
