from hypothesis import given
from hypothesis import strategies as st

from corkage.config.config_file import ModelEntry
from corkage.config.model_settings import ModelSettings
from corkage.formats.format import VersionFiles
from corkage.lifecycle.plan import Free, Load, Restore, Retire, Situation, VersionSpec, next_step

POLICIES = [
    {"latest": {"num_versions": 1}},
    {"latest": {"num_versions": 2}},
    {"all": {}},
    {"specific": {"versions": [1, 3]}},
]


def entry(policy=POLICIES[0], **settings):
    return ModelEntry(ModelSettings(name="m", model_version_policy=policy, **settings))


def files(fingerprint="old"):
    return VersionFiles("model.onnx", (("model.onnx", fingerprint),))


OLD = VersionSpec(entry(), files())


def test_the_new_version_loads_before_the_old_one_retires():
    found = {1: files(), 2: files()}
    assert next_step(Situation(entry(), found, {1: OLD}, {})) == Load(2, OLD)
    assert next_step(Situation(entry(), found, {1: OLD, 2: OLD}, {})) == Retire(1)
    assert next_step(Situation(entry(), found, {2: OLD}, {})) is None


def test_an_older_version_stands_in_for_one_that_failed_until_its_files_change():
    assert next_step(Situation(entry(), {1: files(), 2: files()}, {}, {2: OLD})) == Load(1, OLD)
    assert next_step(Situation(entry(), {1: files(), 2: files("new")}, {1: OLD}, {2: OLD})).version == 2


def test_nothing_retires_while_its_successor_is_broken_or_still_arriving():
    assert next_step(Situation(entry(), {2: files()}, {1: OLD}, {2: OLD})) is None
    assert next_step(Situation(entry(), {2: files()}, {1: OLD}, {}, still_changing={2})) is None


def test_a_setting_reloads_and_a_policy_does_not():
    assert next_step(Situation(entry(nireq=3), {1: files()}, {1: OLD}, {})).spec.entry.settings.nireq == 3
    assert next_step(Situation(entry({"all": {}}), {1: files()}, {1: OLD}, {})) is None


def test_a_sleeping_model_frees_its_versions_and_is_only_offered_new_ones():
    asleep = Situation(entry(), {1: files(), 2: files()}, {1: OLD}, {}, is_awake=False)
    assert next_step(asleep) == Free(1, stays_offered=True)
    assert next_step(asleep._replace(not_in_memory=[1])) == Load(2, OLD, in_memory=False)


def test_a_version_whose_files_no_longer_load_stays_on_offer_only_with_a_copy_of_the_good_ones():
    broken = VersionSpec(entry(), files("broken"))
    asleep = Situation(entry(), {1: broken.source}, {1: OLD}, {1: broken}, is_awake=False)
    assert next_step(asleep) == Free(1, stays_offered=False)
    assert next_step(asleep._replace(last_good={1: OLD})) == Free(1, stays_offered=True)

    woken = asleep._replace(is_awake=True, not_in_memory=[1])
    assert next_step(woken._replace(last_good={1: OLD})) == Restore(1, in_memory=True)
    assert next_step(woken) == Retire(1)


def test_a_woken_model_loads_its_present_files_unless_storage_is_out_of_reach():
    woken = Situation(entry(), {1: files()}, {1: OLD}, {}, not_in_memory=[1], last_good={1: OLD})
    assert next_step(woken) == Load(1, OLD)
    assert next_step(woken._replace(is_outage=True)) == Restore(1, in_memory=True)


WORLDS = st.tuples(
    st.none() | st.builds(entry, st.sampled_from(POLICIES), nireq=st.integers(0, 1)),
    st.dictionaries(st.integers(1, 4), st.sampled_from(["old", "new", "broken"]).map(files)),
)


@given(st.lists(WORLDS, min_size=1, max_size=8))
def test_any_sequence_of_changes_converges_and_never_leaves_a_wanted_model_unserved(worlds):
    serving, failed = {}, {}
    for wanted, found in worlds:
        selected = wanted.settings.model_version_policy.select(found) if wanted else []
        was_served = bool(serving)
        for _ in range(12):
            if not (step := next_step(Situation(wanted, found, serving, failed))):
                break
            if isinstance(step, Retire):
                del serving[step.version]
            elif step.spec.source == files("broken"):
                failed[step.version] = step.spec
            else:
                serving[step.version] = step.spec
            assert serving or not (was_served and selected)
        else:
            raise AssertionError("no end in sight")
        if all(found[version] != files("broken") for version in selected):
            assert sorted(serving) == sorted(selected)
            assert all(VersionSpec(wanted, found[version]).same_as(serving[version]) for version in serving)


VERSIONS = st.dictionaries(
    st.integers(1, 3), st.sampled_from(["old", "new"]).map(lambda f: VersionSpec(entry(), files(f)))
)


@given(WORLDS, VERSIONS, VERSIONS, st.sets(st.integers(1, 3)), st.booleans(), st.booleans())
def test_the_plan_ends_also_with_sleep_an_outage_and_last_good_files(
    world, offered, good, changing, is_awake, is_outage
):
    failed, not_in_memory = {}, set(offered)
    now = Situation(*world, offered, failed, changing, (), is_awake, not_in_memory, good, is_outage)
    for _ in range(30):
        match step := next_step(now):
            case None:
                return
            case Retire(version):
                del offered[version]
                not_in_memory.discard(version)
            case Load(version, spec, True) if spec.source == files("broken"):
                failed[version] = spec
            case Load(version) | Restore(version):
                offered[version] = step.spec if isinstance(step, Load) else good[version]
                (not_in_memory.discard if step.in_memory else not_in_memory.add)(version)
    raise AssertionError("no end in sight")


def test_a_superseded_version_loads_again_and_stays_if_that_fails_unless_it_is_disproved():
    slow = Situation(entry(), {1: files()}, {1: OLD}, {}, superseded=[1])
    wrong = slow._replace(disproved=[1])
    assert next_step(slow) == next_step(wrong) == Load(1, OLD)
    assert next_step(slow._replace(failed={1: OLD})) is None
    assert next_step(wrong._replace(failed={1: OLD})) == Free(1, False)
    bad_edit = entry(nireq=3)
    assert next_step(wrong._replace(entry=bad_edit, failed={1: VersionSpec(bad_edit, files())})) == Load(1, OLD)
    assert next_step(wrong._replace(entry=None)) == Retire(1)
