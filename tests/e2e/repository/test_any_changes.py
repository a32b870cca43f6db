"""Whatever is done to the files and the config, a polling server ends up serving what they then say."""

import random
import shutil

import pytest

from harness import models
from harness.calls import Refused
from harness.server import wait_until
from harness.traffic import amount

POLICIES = [{"latest": {"num_versions": 1}}, {"latest": {"num_versions": 2}}, {"all": {}}]


def wanted(amounts, policy):
    newest_first = sorted(amounts, reverse=True)
    return {version: amounts[version] for version in newest_first[: policy.get("latest", {}).get("num_versions")]}


def served(server, name):
    try:
        return {v: amount(server, name, version=v) for v, state in server.states(name).items() if state == "AVAILABLE"}
    except Refused:
        return None


@pytest.mark.parametrize("seed", range(4))
def test_it_converges(polled, tmp_path, seed):
    choose, names = random.Random(seed), [f"m{seed}", f"n{seed}"]
    amounts, policies = {name: {} for name in names}, {}
    for name in names:
        (tmp_path / name).mkdir()
    for step in range(1, 41):
        name, version, action = choose.choice(names), choose.randint(1, 4), choose.random()
        folder = tmp_path / name / str(version)
        if action < 0.5:
            if action < 0.15 and folder.exists():
                (folder / "m.onnx").write_text("half of it")
                polled.server.reload()
            models.adder(folder / "m.onnx", step)
            amounts[name][version] = step
        elif action < 0.7:
            shutil.rmtree(folder, ignore_errors=True)
            amounts[name].pop(version, None)
        elif action < 0.92:
            policies[name] = choose.choice(POLICIES)
        else:
            policies.pop(name, None)
        polled.configure(**{n: {"base_path": tmp_path / n, "model_version_policy": p} for n, p in policies.items()})
        if step % 10 == 0:
            expected = [wanted(amounts[name], policies[name]) if name in policies else {} for name in names]
            wait_until(lambda expected=expected: [served(polled.server, name) for name in names] == expected, expected)
