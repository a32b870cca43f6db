"""No request's schema or pattern holds up another request, or gets it blamed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from harness.forking.patches import patched_with
from harness.generative import (
    bystanders,
    chat,
    content,
    exactly,
    language,
    model_processes,
    refusal,
    reply,
    schema_format,
    serving,
)
from harness.server import wait_until

CHECKER = "corkage.tasks.language.constraints.checker_host"
STRING = {"type": "string"}
# To find that a value fits none of these takes 2**50 comparisons.
DOUBLING = {
    f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}", "minimum": low} for low in (0, 1)]} for n in range(50)
} | {"d50": {"not": {}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("formats"), {"m": language()}, "--workers=1") as started:
        yield started


def pattern(source):
    return {"type": "regex", "pattern": source}


@pytest.mark.parametrize(
    "costly",
    [
        pytest.param(pattern(r"(\w+\s?){1,40}"), id="ambiguous"),
        pytest.param(pattern("[a-z ]{0,200}"), id="counted"),
        pytest.param(pattern("(a|b)*a(a|b){30}"), id="exponential"),
        pytest.param(schema_format({"type": "object", "properties": dict.fromkeys(range(20_000), STRING)}), id="wide"),
        pytest.param(
            schema_format(
                {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "minItems": n % 2} for n in range(300)]}
            ),
            id="overlapping",
        ),
    ],
)
def test_a_format_that_would_slow_every_step_takes_a_cheap_form(server, costly):
    with bystanders(server, "m"), ThreadPoolExecutor(1) as pool:
        asking = pool.submit(chat, server, "m", response_format=costly, max_tokens=60)
        assert not content(server, "m", response_format=pattern("[0-9,]+"), max_tokens=60).strip("0123456789,")
        response = asking.result()
    assert response.status_code == 200 or "the model's answer does not fit" in refusal(response)["message"]


def test_a_pattern_that_would_backtrack_is_matched_at_once(server):
    with bystanders(server, "m"):
        response = chat(server, "m", response_format=schema_format({"const": "a" * 40 + "!", "pattern": "^(a+)+$"}))
    assert "does not match" in refusal(response)["message"]


def test_a_check_that_never_ends_holds_up_no_other_and_is_ended(server):
    endless = schema_format({"const": 1, "if": {"$ref": "#/$defs/d0"}, "then": False, "$defs": DOUBLING})

    def checks_that_gave_way():
        usual = model_processes(server)[0].nice()
        # The first try at the check may end meanwhile.
        with suppress(psutil.NoSuchProcess):
            return [each for each in model_processes(server, CHECKER) if each.nice() > usual]

    with ThreadPoolExecutor(1) as pool:
        costly = pool.submit(chat, server, "m", response_format=endless, n=8)
        (process,) = wait_until(checks_that_gave_way, "the check to be under way")
        with ExitStack() as stack:
            process.suspend()
            stack.callback(process.resume)
            with bystanders(server, "m"):
                assert content(server, "m", response_format=schema_format({"type": "boolean"})) in ("true", "false")
            assert not costly.done()
        assert "of processor time" in refusal(costly.result())["message"]


def test_a_format_past_a_limit_is_refused(server):
    long = schema_format({"description": "a" * 2**20})
    assert "at most 1048576 characters" in refusal(chat(server, "m", response_format=long))["message"]


def has_ended(process):
    """A dying process loses its command line before it closes its sockets."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_end_of_the_checkers_processes_fails_no_later_request(server):
    reply(server, "m", response_format=schema_format({"const": 1}))
    for process in (killed := model_processes(server, CHECKER)):
        process.kill()
    wait_until(lambda: all(map(has_ended, killed)) and not model_processes(server, CHECKER), "the processes to end")
    assert content(server, "m", response_format=schema_format({"const": 2})) == "2"


FEW_GRAMMARS = """
import sys
if "corkage.tasks.genai.host" in sys.orig_argv:
    from corkage.tasks.genai import language
    language.MOST_GRAMMARS = 3
"""


def test_a_process_that_holds_many_grammars_is_replaced_and_no_request_is_lost(tmp_path):
    with serving(tmp_path, {"m": language()}, env=patched_with(FEW_GRAMMARS, tmp_path)) as server:
        texts = [f"Answer {number}. " * 10 for number in range(24)]

        def ask(text):
            return content(server, "m", response_format=exactly(text))

        assert list(map(ask, texts[:4])) == texts[:4]
        assert "has compiled 3 grammars" in server.log
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(ask, texts[4:])) == texts[4:]
        assert server.log.count("is replaced to free their memory") > 1
        assert "starting another" not in server.log
