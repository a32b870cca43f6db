from hypothesis import given
from hypothesis import strategies as st

from corkage.errors import LoadError
from corkage.servables.graphs.from_pbtxt import translate_pbtxt
from corkage.servables.graphs.topology import Topology
from harness.handlers import converter, graph, model_node, python_node

STREAMS = st.lists(
    st.sampled_from(["a", "b", "T:a", "OVTENSOR:b", "OVMS_PY_TENSOR:c", "LOOPBACK:l", "OVTENSORS:c", ":0:a", "::"]),
    max_size=2,
).map(" ".join)
NODES = st.one_of(
    st.builds(python_node, st.sampled_from("pq"), STREAMS, STREAMS),
    st.builds(model_node, st.sampled_from("mn"), st.just("model"), STREAMS, STREAMS),
    st.builds(converter, STREAMS, STREAMS),
    st.text('node{}:"[]/ .\n', max_size=8),
)


@given(STREAMS, STREAMS, st.lists(NODES, max_size=3))
def test_any_graph_is_translated_or_refused_in_words(tmp_path_factory, inputs, outputs, nodes):
    folder = graph(tmp_path_factory.getbasetemp() / "any", inputs, outputs, *nodes)
    try:
        topology = Topology(translate_pbtxt(folder / "graph.pbtxt"))
    except LoadError as error:
        assert len(str(error)) > 15
    else:
        assert all(stream in topology.producers for each in topology.nodes for _, stream in each.inputs)
