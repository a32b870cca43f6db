"""The part of the plan that concerns graphs and the models that they use. Like `plan`, it is pure."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from corkage.config.config_file import ModelEntry
from corkage.errors import CorkageError, LoadError, NotLoaded
from corkage.servables.graphs.description import ModelCall, Node
from corkage.servables.graphs.port_types import NodePorts, derive_ports
from corkage.serving.records import LoadedVersion, ModelRecord, Records, State, Status
from corkage.serving.resolution import resolve
from corkage.tensors.ports import Ports
from corkage.tensors.shapes import ANY_SHAPE


class GraphDependencies(NamedTuple):
    """What one version of a graph asks of the repository, from when it is read until its last request has ended."""

    models: frozenset[str]
    subconfig: Mapping[str, ModelEntry]
    # This is the graph's own entry, once it has been loaded from it.
    loaded_from: ModelEntry | None = None


# Each name has the dependencies of its versions, the oldest first.
Graphs = Mapping[str, Sequence[GraphDependencies]]


def subconfig_entries(graphs: Graphs, known: Mapping[str, ModelEntry]) -> dict[str, ModelEntry]:
    """The models that graphs bring along, which load when their graph says. Of its versions, the newest wins."""
    return {
        name: entry.with_loading_of(known[graph].settings) if graph in known else entry
        for graph, versions in graphs.items()
        for each in versions
        for name, entry in each.subconfig.items()
    }


def held_models(graphs: Graphs, desired: Mapping[str, ModelEntry]) -> set[str]:
    """Models that were removed along with a graph, and have to stay until that graph's last request has ended."""
    return {
        model
        for name, versions in graphs.items()
        for each in versions
        if each.loaded_from and each.loaded_from != desired.get(name)
        for model in each.models - desired.keys()
    }


def reachable_models(graphs: Graphs, models: frozenset[str]) -> frozenset[str]:
    """These models, and all that the graphs among them use in turn."""
    while further := {model for name in models for each in graphs.get(name, ()) for model in each.models} - models:
        models |= further
    return models


def with_graph_ports(record: ModelRecord, records: Records) -> ModelRecord:
    """The record with each graph's ports typed by the models that are served now, or with its error."""
    versions, statuses = dict(record.versions), dict(record.statuses)
    for version, loaded in record.versions.items():
        try:
            versions[version] = with_typed_ports(loaded, records)
        except LoadError as error:
            versions[version] = loaded._replace(error=error.detached())
            statuses[version] = Status(State.LOADING, error.detached())
    return replace(record, versions=versions, statuses=statuses)


def with_typed_ports(loaded: LoadedVersion, records: Records) -> LoadedVersion:
    """Raises LoadError if it is a graph, and one of its models is missing or does not fit."""
    if not (graph := loaded.info.graph):
        return loaded
    calls = {node: node.call for node in graph.topology.nodes if isinstance(node.call, ModelCall)}
    models = {node: _model_of(node, call, records) for node, call in calls.items()}
    inputs, outputs = derive_ports(graph.topology, graph.handler_ports | {n: _ports_of(m) for n, m in models.items()})
    undescribed = {calls[node] for node, model in models.items() if not model or model.undescribed_models}
    info = loaded.info._replace(inputs=inputs, outputs=outputs)
    return loaded._replace(info=info, undescribed_models=tuple(sorted(undescribed)))


def _model_of(node: Node, call: ModelCall, records: Records) -> LoadedVersion | None:
    """This gives None for a sleeping model that has not loaded yet, since a call to the graph will have it tried."""
    try:
        number = resolve(records, *call)
    except CorkageError as error:
        if isinstance(error, NotLoaded) and records[call.name].is_asleep:
            return None
        raise LoadError(f"node {node.name!r} cannot use {call.name!r}: {error}") from None
    return records[call.name].versions.get(number)


def _ports_of(model: LoadedVersion | None) -> NodePorts:
    if not model:
        return NodePorts(Ports(), Ports())
    sides = model.info.inputs, model.info.outputs
    if model.settings.has_auto_shape:
        return NodePorts(*(Ports(replace(port, shape=ANY_SHAPE) for port in side) for side in sides))
    return NodePorts(*sides)
