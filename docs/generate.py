"""Writes the parts of the manual that come from the code: the flags, the config keys, their schema, and the Python API.

Run it after a change to any of those. It writes into the folder that it is given, or else beside itself.
"""

import argparse
import inspect
import io
import re
import sys
import typing
from contextlib import redirect_stdout, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from unittest.mock import patch

from pydantic import BaseModel

import corkage
import corkage_client
from corkage.cli.flags import Parser
from corkage.cli.main import COMMANDS, main
from corkage.config.config_file import ConfigDocument, ModelConfigItem
from corkage.config.flags import flag_for
from corkage.config.model_settings import ModelSettings

NOTICE = "<!-- docs/generate.py writes this page from the code. Edit the code, and run it again. -->"
# A class that inherits much, as Tensor does from NumPy's array, is documented only for these members.
PUBLIC_MEMBERS = {"Tensor": ["from_elements", "elements", "texts"], "AsyncClient": []}


def as_markdown(text):
    """Help texts are plain, so whatever Markdown would take for markup is escaped, except within backticks."""
    pieces = re.split(r"(`[^`]*`)", text)
    return "".join(each if each.startswith("`") else re.sub(r"[<*\[]", r"\\\g<0>", each) for each in pieces)


def table(headers, rows):
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *cells))


def page(title, *paragraphs):
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, paragraphs)]) + "\n"


class ParserBuilt(Exception):
    pass


def parser_of(*arguments):
    """A command builds its parser as it runs, so it is stopped at the moment that it would use it."""
    with patch.object(Parser, "read", autospec=True, side_effect=ParserBuilt) as read, suppress(ParserBuilt):
        main([*arguments, "--help"])
    return read.call_args.args[0]


def argument_rows(group):
    for action in group._group_actions:
        if action.help != argparse.SUPPRESS and action.dest != "help":
            value = (action.metavar or action.dest.upper()) if action.nargs != 0 and action.metavar != "BOOL" else ""
            written = " ".join(filter(None, [*action.option_strings, value]))
            yield f"`{written}`", as_markdown((action.help or "").replace("%%", "%"))


def flags_page():
    parts = []
    for group in parser_of()._action_groups:
        if rows := list(argument_rows(group)):
            title = group.title[0].upper() + group.title[1:]
            parts += [f"### {title}", table(["Flag", "Meaning"], rows)]
    for command in COMMANDS:
        parser = parser_of(command)
        rows = [row for group in parser._action_groups for row in argument_rows(group)]
        notes = [parser.description, *(group.description for group in parser._action_groups)]
        parts += [
            f"## corkage {command}",
            as_markdown(" ".join(filter(None, notes))),
            table(["Argument", "Meaning"], rows),
        ]
    introduction = (
        "This page has what `corkage --help` and each command's `--help` print. A flag that takes no value turns "
        "something on. Dashes work in place of underscores. [Configuration](configuration.md) says how the flags "
        "fit together."
    )
    return page("Flags and commands", introduction, "## corkage", *parts)


def sections_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def key_rows(section, prefix=""):
    """A key within an object is written after its parent's and a dot."""
    for key, field in section.model_fields.items():
        name, default, meaning = prefix + (field.alias or key), field.default, field.description or ""
        if field.is_required():
            meaning += " It is required."
        elif "Default" not in meaning and isinstance(default, bool | int | float | str) and default != "":
            meaning += f" Default: {str(default).lower()}."
        yield f"`{name}`", as_markdown(meaning)
        for inner in set(sections_in(field.annotation)) - {ModelSettings, ModelConfigItem}:
            yield from key_rows(inner, f"{name}.")


def keys_page():
    in_help_order = [action.dest for action in parser_of()._actions]
    settings = sorted(key_rows(ModelSettings), key=lambda row: in_help_order.index(row[0].strip("`").split(".")[0]))
    renamed = [f"`{key}` is `{flag}`" for key in ModelSettings.model_fields if (flag := flag_for(key)) != f"--{key}"]
    return page(
        "Config keys",
        "These are all the keys of a [config file](configuration.md#the-config-file). A dot stands for nesting, "
        "within an object or within each item of a list. So "
        '`routing.shadow` is written as `"routing": {"shadow": 3}`.',
        "## The settings of a model",
        f"For a single model, each key is also a flag of the same name, except that {' and '.join(renamed)}.",
        table(["Key", "Meaning"], settings),
        "## The rest of the file",
        table(["Key", "Meaning"], key_rows(ConfigDocument)),
    )


def signature(function):
    """The annotations are left out, since they name private types."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def prose(documented):
    paragraphs = inspect.cleandoc(documented.__doc__ or "").split("\n\n")
    return "\n\n".join(each if each.startswith(" ") else as_markdown(each) for each in paragraphs)


def class_parts(name, kind):
    yield f"### {name}"
    yield prose(kind)
    if issubclass(kind, Exception):
        bases = [base.__name__ for base in kind.__bases__ if base.__name__ in (*corkage_client.__all__, "TimeoutError")]
        yield bases and f"It is a kind of `{'` and of `'.join(bases)}`."
    elif is_dataclass(kind):
        yield f"Its fields are {', '.join(f'`{each.name}`' for each in fields(kind))}."
    else:
        if inspect.isfunction(kind.__init__) and name not in PUBLIC_MEMBERS:
            yield from (f"#### `{name}{signature(kind.__init__)}`", prose(kind.__init__))
        for key in PUBLIC_MEMBERS.get(name, [key for key in vars(kind) if not key.startswith("_")]):
            if isinstance(member := getattr(kind, key), property):
                yield from (f"#### `{key}`", prose(member))
            elif callable(member):
                yield from (f"#### `{key}{signature(member)}`", prose(member))


def python_page():
    parts = []
    for module in (corkage_client, corkage):
        kinds = {name: getattr(module, name) for name in module.__all__}
        parts += [f"## {module.__name__}", prose(module)]
        for name in sorted(
            kinds, key=lambda name: (issubclass(kinds[name], Exception), name not in ("Client", "Server"))
        ):
            parts += class_parts(name, kinds[name])
    introduction = (
        "These are all the public names. [The Python client](client.md), [Python and graphs](python-and-graphs.md) and "
        "[The server in a Python program](in-process-server.md) show them in use."
    )
    return page("The Python API", introduction, *parts)


def schema():
    with redirect_stdout(io.StringIO()) as printed:
        main(["check", "--schema"])
    return printed.getvalue()


PAGES = {
    "reference/flags.md": flags_page,
    "reference/config-keys.md": keys_page,
    "reference/python-api.md": python_page,
    "config.schema.json": schema,
}

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    (folder / "reference").mkdir(exist_ok=True)
    for path, write in PAGES.items():
        (folder / path).write_text(write())
