// The whole server on one page: what is failing, busy, unverified or not in memory.

import { drawCharts } from "./charts.js";
import { failure, html, note, section, table, warning } from "./dom.js";
import { meanMilliseconds, periodOf, total } from "./traffic.js";
import { linkTo, milliseconds, stateBadge } from "./wording.js";

const MOST_NAMES_UNFOLDED = 20;

export function drawOverview(models, traffic, isStale) {
  const heading = html("h2", { tabindex: -1 }, "Overview");
  if (!models.length) return [heading, note("No model is configured.")];
  return [
    heading,
    drawCharts(traffic.of()),
    html("div", { class: "facts" }, failing(models, isStale), busy(models, traffic), html("div", { class: "columns" }, unverified(models), notInMemory(models))),
  ];
}

function failing(models, isStale) {
  const troubled = ["failed", "warning"].flatMap((state) => models.filter((model) => model.state === state));
  const problems = ({ name, state, failures, warnings }) => html("div", { class: "problem", "data-key": name },
    html("p", {}, linkTo(name), " ", stateBadge(state, isStale)), failures.map((text) => failure(text)), warnings.map((text) => warning(text)));
  return section("Failing", troubled.length ? troubled.map(problems) : note("No model has a failure."));
}

function busy(models, traffic) {
  const active = models.map(({ name, counts }) => ({ ...counts, ...total(traffic.of(name)), name }))
    .filter((each) => each.succeeded || each.failed || each.queued || each.in_progress)
    .sort((a, b) => b.waiting - a.waiting || b.succeeded + b.failed - a.succeeded - a.failed);
  const period = periodOf(traffic.of());
  if (!active.length) return section("Busy", note(traffic.of().length ? `No model was called in ${period}.` : "Nothing has been watched yet."));
  const rows = active.map((each) => [
    linkTo(each.name),
    each.succeeded.toLocaleString("en"),
    html("span", { class: each.failed > 0 && "failed" }, each.failed.toLocaleString("en")),
    milliseconds(meanMilliseconds(each, "succeeded")),
    milliseconds(meanMilliseconds(each, "queued")),
    each.in_progress,
    each.waiting,
  ]);
  return section("Busy", table(["Model", "Succeeded", "Failed", "Mean time", "Mean wait", "In progress now", "Waiting now"], rows),
    note(`These are the requests of ${period}. A call from a graph counts only towards the wait.`));
}

function unverified(models) {
  const reasons = models.flatMap(({ name, versions }) =>
    [...new Set(versions.map((each) => each.not_verified_because))].filter(Boolean).map((reason) => [`Because ${reason}`, name]));
  return section("Not verified", reasons.length ? grouped(reasons) : note("Every model file that has been loaded agrees with its reference."));
}

function notInMemory(models) {
  function reasonOf({ state, is_asleep: isAsleep }) {
    if (state === "loading") return "Still loading";
    if (state === "unloaded") return "Unloaded until a client loads it";
    return isAsleep && state !== "failed" && "Loads when it is called";
  }
  const reasons = models.map((model) => [reasonOf(model), model.name]).filter(([reason]) => reason);
  return section("Not in memory", reasons.length ? grouped(reasons) : note("No model is waiting to be loaded."));
}

function grouped(reasonsAndNames) {
  return [...Map.groupBy(reasonsAndNames, ([reason]) => reason)].map(([reason, pairs]) => {
    const names = html("p", { class: "names" }, pairs.map(([, name]) => linkTo(name)));
    return pairs.length > MOST_NAMES_UNFOLDED
      ? html("details", { "data-key": reason }, html("summary", {}, `${reason}: ${pairs.length} models`), names)
      : html("div", { "data-key": reason }, note(`${reason}:`), names);
  });
}
