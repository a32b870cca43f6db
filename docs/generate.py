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
from itertools import chain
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


class Argument(typing.NamedTuple):
    key: str
    name: str
    value: str
    meaning: str

    @property
    def row(self):
        return f"`{f'{self.name} {self.value}'.strip()}`", as_markdown(self.meaning)


def arguments_in(*groups):
    for action in (action for group in groups for action in group._group_actions):
        if action.help != argparse.SUPPRESS and action.dest != "help":
            value = (action.metavar or action.dest.upper()) if action.nargs != 0 and action.metavar != "BOOL" else ""
            yield Argument(action.dest, " ".join(action.option_strings), value, (action.help or "").replace("%%", "%"))


def server_groups():
    """The flags of `corkage` itself, by the titles of its help."""
    groups = {each.title[0].upper() + each.title[1:]: list(arguments_in(each)) for each in parser_of()._action_groups}
    return {title: flags for title, flags in groups.items() if flags}


def are_of_a_model(flags):
    return all(each.key in ModelSettings.model_fields for each in flags)


def link_to(title, path=""):
    return f"[{title}]({path}#{re.sub(r'[^a-z0-9_ -]', '', title.lower()).replace(' ', '-')})"


def names_of(flags):
    return ", ".join(f"`{each.name}`" for each in flags)


def notes_of(parser):
    return [note for note in (parser.description, *(group.description for group in parser._action_groups)) if note]


def beyond(base, argument):
    """What an argument's help adds to that of `base`, or None if it does not begin with that."""
    if argument[:3] == base[:3] and argument.meaning.startswith(base.meaning):
        return argument.meaning.removeprefix(base.meaning).strip()
    return None


def command_parts(command, parser, elsewhere, shared_notes):
    """An argument that is explained `elsewhere`, under one of those links, is only named."""
    arguments = list(arguments_in(*parser._action_groups))
    explained = [each for group in elsewhere.values() for each in group]
    rows = []
    for each in arguments:
        if more := next(filter(None, (beyond(base, each) for base in explained)), None):
            rows.append(each._replace(meaning=f"As in the shared arguments. {more}").row)
        elif each not in explained:
            rows.append(each.row)
    also = []
    for link, group in elsewhere.items():
        taken = [each for each in group if each.name and each in arguments]
        others = [each for each in group if each.name and each not in arguments]
        if taken:
            is_most = len(taken) > 3 * len(others) > 0
            listed = f"all but {names_of(others)}" if is_most else names_of(taken) if others else "all"
            also.append(f"Of {link}, it takes {listed}.")
    heading = " ".join(["corkage", command, *(each.value for each in arguments if not each.name)])
    description = as_markdown(" ".join(note for note in notes_of(parser) if note not in shared_notes))
    return f"## corkage {command}", f"`{heading}`", description, table(["Argument", "Meaning"], rows), "\n".join(also)


def flags_page():
    groups, parsers = server_groups(), {command: parser_of(command) for command in COMMANDS}
    of_a_model = {title: flags for title, flags in groups.items() if are_of_a_model(flags)}
    of_the_server = {title: flags for title, flags in groups.items() if title not in of_a_model}
    uses = [each for parser in parsers.values() for each in arguments_in(*parser._action_groups)]
    shared = [
        base
        for base in sorted(dict.fromkeys(uses), key=lambda each: bool(each.name))
        if sum(beyond(base, each) is not None for each in uses) > 1 and base not in chain(*groups.values())
    ]
    notes = [note for parser in parsers.values() for note in notes_of(parser)]
    shared_notes = [note for note in dict.fromkeys(notes) if notes.count(note) > 1]
    elsewhere = {
        "[the shared flags](#arguments-that-commands-share)": shared,
        "[a model's flags](#a-models-settings)": list(chain(*of_a_model.values())),
        "[the server's flags](#the-servers-flags)": list(chain(*of_the_server.values())),
    }
    links = [(link_to(title, "config-keys.md"), names_of(flags)) for title, flags in of_a_model.items()]
    parts = [
        "## A model's settings",
        "These flags describe a single model. Each is explained under its key in a config file.",
        table(["Group", "Flags"], links),
        "## The server's flags",
    ]
    for title, flags in of_the_server.items():
        parts += [f"### {title}", table(["Flag", "Meaning"], [each.row for each in flags])]
    parts += ["## Arguments that commands share", table(["Argument", "Meaning"], [each.row for each in shared])]
    parts += map(as_markdown, shared_notes)
    for command, parser in parsers.items():
        parts += command_parts(command, parser, elsewhere, shared_notes)
    introduction = (
        "This page has the flags of `corkage --help` and of each command's `--help`. A setting that is true or false "
        "is turned on by its flag alone, and off by `false` after it. Dashes work in place of underscores. "
        "[Configuration](configuration.md) says how the flags fit together."
    )
    return page("Flags and commands", introduction, *parts)


def sections_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def key_rows(section, prefix="", explained=()):
    """A key within an object is written after its parent's and a dot, unless that object is `explained` elsewhere."""
    for key, field in section.model_fields.items():
        name, default, meaning = prefix + (field.alias or key), field.default, field.description or ""
        if field.is_required():
            meaning += " It is required."
        elif "Default" not in meaning and isinstance(default, bool | int | float | str) and default != "":
            meaning += f" Default: {str(default).lower()}."
        yield f"`{name}`", as_markdown(meaning)
        for inner in set(sections_in(field.annotation)) - set(explained):
            yield from key_rows(inner, f"{name}.", explained)


def keys_page():
    rows = {key: [] for key in ModelSettings.model_fields}
    for row in key_rows(ModelSettings):
        rows[row[0].strip("`").split(".")[0]].append(row)
    groups = {
        title: [row for each in flags for row in rows.pop(each.key)]
        for title, flags in server_groups().items()
        if are_of_a_model(flags)
    }
    # The flags of these keys are the server's, since they apply to all its models.
    groups["When it is in memory"] = [row for left in rows.values() for row in left]
    within = [inner for field in ModelSettings.model_fields.values() for inner in sections_in(field.annotation)]
    renamed = [f"`{key}` is `{flag}`" for key in ModelSettings.model_fields if (flag := flag_for(key)) != f"--{key}"]
    return page(
        "Config keys",
        "These are all the keys of a [config file](configuration.md#the-config-file). A dot stands for nesting, "
        "within an object or within each item of a list. So "
        '`routing.shadow` is written as `"routing": {"shadow": 3}`.',
        "## The settings of a model",
        f"For a single model, each key is also a flag of the same name, except that {' and '.join(renamed)}.",
        *(part for title, group in groups.items() for part in (f"### {title}", table(["Key", "Meaning"], group))),
        "## The rest of the file",
        table(["Key", "Meaning"], key_rows(ConfigDocument, explained=[ModelSettings, ModelConfigItem, *within])),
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
        # Error's own text says that it is the base of them all.
        yield bases not in ([], ["Error"]) and f"It is a kind of `{'` and of `'.join(bases)}`."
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
