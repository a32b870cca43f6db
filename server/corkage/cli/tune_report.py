"""What `corkage tune` prints."""

import json
import shlex
import sys
import textwrap
from dataclasses import asdict
from typing import Any

from corkage.cli.latency_plot import Curve, Point, text_plot
from corkage.cli.tables import print_table
from corkage.config.server_settings import ServerSettings
from corkage.errors import printable
from corkage.tools.tuning.offers import MOST_SLOWDOWN, Offer, Offers
from corkage.tools.tuning.search import Findings
from corkage.tools.tuning.subject import Candidate, merged
from corkage.tools.tuning.trials import Load, Trial
from corkage.tools.wording import counted

_MARKS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


def show_progress(step: Trial | str) -> None:
    if isinstance(step, Trial):
        outcome = "; ".join(filter(None, [_figures(step.measured) if step.measured else "", _objection(step)]))
        step = f"Tried {_describe(step)}{', in a server' * bool(step.flags)}: {outcome}"
    print(printable(step), file=sys.stderr)


def as_json(entry: Candidate, findings: Findings) -> str:
    def offered(offer: Offer | None) -> dict[str, Any] | None:
        if not offer:
            return None
        return {"config": merged(entry, offer.trial.settings), "flags": _flags(offer.trial), "measured": offer.load}

    advised, rate, latency = map(offered, findings.offers or [None] * 3)
    document = (advised or {"config": None, "flags": [], "measured": None}) | {
        "best_for_rate": rate,
        "best_for_latency": latency,
        "why_not_batching": findings.why_not_batching,
        "why_not_padding": findings.why_not_padding,
        "notes": findings.notes,
        "trials": list(map(asdict, findings.trials)),
    }
    return json.dumps(document, indent=2)


def curves(findings: Findings) -> list[Curve]:
    """The p99 of each usable trial. Times in a server and in this process do not compare, so a plot has one kind."""
    in_server = any(trial.flags and not trial.objection for trial in findings.trials)
    return [
        Curve(f"{mark} {_describe(trial)}", [Point(x["requests_per_second"], x["p99_ms"], mark) for x in trial.loads])
        for mark, trial in _marked(findings)
        if not trial.objection and bool(trial.flags) == in_server
    ]


def show(entry: Candidate, findings: Findings) -> None:
    columns = ("", "Settings", "Clients", "Requests/s", "p99 ms", "Lone p50 ms", "")
    for place, in_server in (("in this process", False), ("in a server, over gRPC", True)):
        if rows := [_row(mark, trial) for mark, trial in _marked(findings) if bool(trial.flags) == in_server]:
            print_table(f"{entry['name']}, {place}", rows, columns)
    if plotted := curves(findings):
        print(text_plot(plotted), end="\n\n")
    lines = [f"No batching: {findings.why_not_batching}"] if findings.why_not_batching else []
    lines += [f"No padding: {findings.why_not_padding}"] if findings.why_not_padding else []
    if findings.offers and (accuracy := findings.offers.advised.trial.accuracy):
        lines.append(f"Precision: {accuracy['summary']}")
    lines += findings.notes
    print(printable("\n".join([*lines, *(_offer_lines(entry, findings.offers) if findings.offers else [])])))


def _offer_lines(entry: Candidate, offers: Offers) -> list[str]:
    advised, rate, latency = offers
    lines = []
    for title, offer in (("Best for latency", latency), ("Best for rate", rate), ("Advised", advised)):
        if offer:
            lines.append(f"{title}: {_describe(offer.trial)}: {_figures(offer.load)}")
            if offer.trial.settings != advised.trial.settings:
                lines.append(f"  {json.dumps(merged(entry, offer.trial.settings))}")
    if rate and rate is not advised and rate.load["p99_ms"] > advised.load["p99_ms"]:
        lines.append(
            f"The advice is the fastest whose p99 stays within {MOST_SLOWDOWN} times that of the best for latency. "
            "--latency_ms sets another limit."
        )
    if flags := _flags(advised.trial):
        lines.append(f"Start the server with {shlex.join(flags)}")
    if "base_path" in entry:
        lines.append(json.dumps({"model_config_list": [{"config": merged(entry, advised.trial.settings)}]}, indent=2))
    return lines


def _marked(findings: Findings) -> list[tuple[str, Trial]]:
    return [(_MARKS[index % len(_MARKS)], trial) for index, trial in enumerate(findings.trials)]


def _row(mark: str, trial: Trial) -> list[object]:
    figures = [""] * 4
    if load := trial.measured:
        times = [f"{load['p99_ms']:.2f}", f"{trial.loads[0]['p50_ms']:.2f}"]
        figures = [load["concurrency"], f"{load['requests_per_second']:.1f}", *times]
    return [mark, _describe(trial), *figures, _objection(trial)]


def _objection(trial: Trial) -> str:
    """An engine may refuse a model at great length. The JSON has all of it."""
    return textwrap.shorten(trial.objection or "", 130, placeholder=" ...")


def _figures(load: Load) -> str:
    clients = counted(load["concurrency"], "client")
    return f"{load['requests_per_second']:.1f} requests/s with {clients}, p99 {load['p99_ms']:.2f} ms"


def _describe(trial: Trial) -> str:
    settings, batching = trial.settings, trial.settings.get("dynamic_batching", {})
    streams = settings.get("num_streams") or settings.get("plugin_config", {}).get("NUM_STREAMS")
    instances = settings.get("instances")
    parts = [
        f"{settings['backend']} on {settings.get('target_device', 'CPU')}" if "backend" in settings else "",
        streams and counted(streams, "stream"),
        instances and counted(instances, "instance"),
        batching and f"{'padded ' * ('padding' in batching)}batches of {batching['max_batch_size']}",
    ]
    return ", ".join(filter(None, [", ".join(filter(None, parts)) or "as given", trial.rung, " ".join(_flags(trial))]))


def _flags(trial: Trial) -> list[str]:
    """Those that differ from the defaults."""
    changed = {k: value for k, value in (trial.flags or {}).items() if value != ServerSettings.model_fields[k].default}
    return [word for key, value in changed.items() for word in (f"--{key}", str(value))]
