"""The names of a model's ports: its signature's, and the public ones in mapping_config.json."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import Field, ValidationError

from corkage.config.fields import Section
from corkage.config.json_files import JsonFile
from corkage.engines.files import MAPPING_FILE
from corkage.errors import ConfigError, LoadError, suggestion
from corkage.tensors.ports import Port, Ports
from corkage.tensors.tensor import Tensor


class PortNames(Section):
    """The contents of mapping_config.json, which maps the model's port names to public ones."""

    inputs: dict[str, str] = Field(default_factory=dict)
    outputs: dict[str, str] = Field(default_factory=dict)


def read_port_names(model_file: Path) -> PortNames:
    path = model_file.with_name(MAPPING_FILE)
    if not path.exists():
        return PortNames()
    try:
        file = JsonFile(path)
        return PortNames.model_validate(file.parse())
    except ConfigError as error:
        raise LoadError(str(error)) from None
    except ValidationError as failure:
        raise LoadError(
            "\n".join(f"{file.place(error['loc'])}: {error['msg']}" for error in failure.errors())
        ) from None


def with_aliases(ports: list[Port], tensor_names: Mapping[str, str]) -> list[Port]:
    """Adds aliases to the ports. `tensor_names` maps each alias to a name that its port already has."""
    return [
        replace(
            port, aliases=port.aliases | {new for new, old in tensor_names.items() if old in port.names} - {port.name}
        )
        for port in ports
    ]


def with_defaults(ports: list[Port], defaults: Mapping[str, Tensor]) -> list[Port]:
    return [replace(port, default=next((defaults[n] for n in port.names if n in defaults), None)) for port in ports]


def publish(ports: Iterable[Port], mapping: dict[str, str], kind: str, warnings: list[str]) -> Ports:
    """The ports under their public names."""
    own = Ports(ports)
    public = {port.index: name for source, name in mapping.items() if (port := own.find(source))}
    for source in mapping:
        if not own.find(source):
            hint = suggestion(source, [port.name for port in own])
            warnings.append(f"{MAPPING_FILE} renames the {kind} {source!r}, which the model lacks{hint}")
    renamed = Ports(
        replace(port, name=public[port.index], aliases=frozenset()) if port.index in public else port for port in own
    )
    names = [port.name for port in renamed]
    if len(set(names)) < len(names) or not all(names):
        raise LoadError(f"each {kind} needs a name of its own, but they are called {names}")
    return renamed
