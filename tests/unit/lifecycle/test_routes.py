from hypothesis import given
from hypothesis import strategies as st

from corkage.config.config_file import ModelEntry
from corkage.config.model_settings import ModelSettings
from corkage.formats.format import VersionFiles
from corkage.lifecycle.plan import Retire, Situation, next_step, selected_versions
from corkage.lifecycle.version_table import Served, VersionTable
from corkage.servables.descriptions import ServableInfo
from corkage.serving.records import LoadedVersion, State
from corkage.serving.routing import named_versions
from corkage.tensors.ports import Ports

VERSIONS = st.integers(1, 5)
WEIGHTS = st.dictionaries(VERSIONS.map(str), st.integers(0, 3)).filter(lambda w: not w or any(w.values()))
SETTINGS = st.builds(
    ModelSettings,
    name=st.just("m"),
    version_labels=st.dictionaries(st.sampled_from(["stable", "canary"]), VERSIONS),
    routing=st.fixed_dictionaries({"weights": WEIGHTS, "shadow": st.none() | VERSIONS}),
)
INFO = ServableInfo(None, "", Ports(), Ports(), {}, False, [], {}, None)
FILES = VersionFiles("model.onnx", ())


def records_on_the_way_to(settings, found, table, is_awake):
    """Takes the reconciler's steps, and yields what clients would see after each."""
    table.desire(entry := ModelEntry(settings))
    yield table.record()
    for _ in range(20):
        serving = {version: each.spec for version, each in table.served.items()}
        step = next_step(Situation(entry, found, serving, {}, kept=table.kept()))
        table.select(selected_versions(entry, found, serving, {}), is_settled=not step)
        yield table.record()
        if not step:
            return
        if isinstance(step, Retire):
            table.remove(step.version, State.END)
        else:
            loaded = LoadedVersion(0, step.version, settings, INFO, None) if is_awake else None
            table.put(step.version, Served(step.spec, loaded, None))
        yield table.record()
    raise AssertionError("no end in sight")


@given(st.lists(SETTINGS, max_size=6), st.booleans())
def test_no_change_of_routing_ever_sends_a_request_to_a_version_that_is_not_there(changes, is_awake):
    """Version 5 is missing."""
    table, found = VersionTable("m"), dict.fromkeys(range(1, 5), FILES)
    *_, before = records_on_the_way_to(ModelSettings(name="m"), found, table, is_awake)
    for settings in changes:
        for record in records_on_the_way_to(settings, found, table, is_awake):
            assert record.routes.default
            assert record.routes.versions <= set(record.offered)
        if 5 in named_versions(settings):
            assert (record.routes.labels, record.routes.weights) == (before.routes.labels, before.routes.weights)
            assert "names version 5" in str(record.error)
        else:
            assert (record.routes.labels, record.routes.weights) == (settings.version_labels, settings.routing.weights)
            latest = 3 if settings.routing.shadow == 4 else 4
            needed = {latest, *named_versions(settings)}
            assert (needed <= set(record.offered), record.error) == (True, None)
            assert needed == set(record.offered) or not is_awake
        before = record
