from corkage.config.config_file import ModelEntry
from corkage.config.model_settings import ModelSettings
from corkage.lifecycle import dependencies
from corkage.lifecycle.dependencies import GraphDependencies
from corkage.servables.descriptions import ServableInfo
from corkage.servables.graphs.description import Binding, Graph, ModelCall, Node
from corkage.servables.graphs.port_types import UntypedGraph
from corkage.servables.graphs.topology import Topology
from corkage.serving.records import LoadedVersion, ModelRecord, State
from corkage.serving.routing import Routes
from corkage.tensors.element_types import BY_DATATYPE
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import PartialShape


def entry(name, path="old"):
    return ModelEntry(ModelSettings(name=name, base_path=path))


def uses(*models, subconfig=(), loaded_from=None):
    return GraphDependencies(frozenset(models), {each.settings.name: each for each in subconfig}, loaded_from)


def record(inputs=(), outputs=(), graph=None):
    info = ServableInfo(None, "", Ports(inputs), Ports(outputs), {}, False, [], {}, graph)
    return ModelRecord({1: LoadedVersion(0, 1, ModelSettings(name="m"), info, None)}, routes=Routes(1))


def model(datatype, input_name="x"):
    ports = [Port(0, name, BY_DATATYPE[datatype], PartialShape.of([3])) for name in (input_name, "y")]
    return record(ports[:1], ports[1:])


def test_the_newest_subconfig_wins_and_an_older_one_keeps_its_own_models():
    graphs = {"g": [uses(subconfig=[entry("a"), entry("b")]), uses(subconfig=[entry("a", "new")])]}
    assert dependencies.subconfig_entries(graphs, {}) == {"a": entry("a", "new"), "b": entry("b")}


def test_a_removed_model_is_held_only_for_a_graph_that_is_going_too():
    graphs = {"g": [uses("a", "b", loaded_from=entry("g"))]}
    assert dependencies.held_models(graphs, {"g": entry("g")}) == set()
    assert dependencies.held_models(graphs, {"g": entry("g", "new"), "b": entry("b")}) == {"a"}
    assert dependencies.held_models({"g": [uses("a")]}, {}) == set()


def test_models_are_reached_through_other_graphs_even_in_a_cycle():
    graphs = {"g": [uses("h")], "h": [uses("a", "g")], "other": [uses("b")]}
    assert dependencies.reachable_models(graphs, frozenset({"h"})) == {"a", "g", "h"}


def test_a_graph_takes_the_types_of_its_model_and_has_an_error_without_one_that_fits():
    ends = [Binding("x", "in")], [Binding("y", "out")]
    graph = record(graph=UntypedGraph(Topology(Graph(*ends, [Node("n", ModelCall("m"), *ends)])), {}))
    for datatype in ("FP32", "INT8"):
        typed = dependencies.with_graph_ports(graph, {"m": model(datatype)}).default
        assert (typed.error, typed.info.inputs["x"].datatype, typed.info.outputs["y"].datatype) == (
            None,
            datatype,
            datatype,
        )
    for records, reason in [({}, "cannot use 'm'"), ({"m": model("FP32", "z")}, "has no input 'x'")]:
        broken = dependencies.with_graph_ports(graph, records)
        assert reason in str(broken.default.error)
        assert broken.statuses[1].state is State.LOADING
