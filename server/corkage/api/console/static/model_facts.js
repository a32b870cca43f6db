// What the server says of a model: its versions and routing, and one version's steps, ports and settings.

import { failure, html, note, section, table, warning } from "./dom.js";
import { drawGraph } from "./graph.js";
import { counted, milliseconds, percent, rounded } from "./wording.js";

const SLOWEST_OPERATIONS = 10;
const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export function drawFacts(model, version, runtime, statistics) {
  const isKnown = Boolean(runtime?.inputs);
  return [
    runtime?.nodes && section("Graph", drawGraph(runtime)),
    html("div", { class: "columns" },
      model.versions.length > 0 && versions(model),
      runtime?.shadow && shadow(runtime.shadow),
      runtime?.spot_checks && spotChecks(runtime.spot_checks),
      runtime?.accuracy && accuracy(runtime.accuracy),
      isKnown && [statistics && steps(runtime, statistics), ports(runtime), inEffect(runtime, version)]),
  ];
}

function versions(model) {
  const rows = model.versions.map(({ number, state, labels, share, is_shadow: isShadow }) => [
    number,
    html("span", { class: state === "failed" && "failed" }, state === "available" && model.is_asleep ? "not in memory" : state),
    labels.join(", "),
    [(share > 0 || !isShadow) && percent(share), isShadow && "shadow"].filter(Boolean).join(", "),
  ]);
  return section("Versions", table(["Version", "State", "Labels", "Share"], rows), note("The share is of the requests that name no version."));
}

function shadow(tally) {
  const rows = [
    ["Same answer", tally.compared ? `${percent(tally.same / tally.compared)} of ${counted(tally.compared, "answer")}` : "Nothing has been compared yet."],
    tally.same_top_class !== null && ["Same top class", percent(tally.same_top_class)],
    tally.largest_difference !== null && ["Largest difference", rounded(tally.largest_difference)],
    ["Failed", tally.failed],
    ["Dropped", tally.dropped],
    tally.compared > 0 && ["Median run", `${milliseconds(tally.shadow_ms)}, against ${milliseconds(tally.served_ms)} as served`],
  ];
  return section(`Shadow: version ${tally.version}`, table(null, rows.filter(Boolean)),
    tally.last_difference && warning("Last difference: ", tally.last_difference), tally.last_failure && failure("Last failure: ", tally.last_failure));
}

function spotChecks(tally) {
  const rows = [
    ["Checked", tally.checked ? `${counted(tally.checked, "live answer")}, against the reference` : "Nothing has been checked yet."],
    tally.checked > 0 && ["Different", html("span", { class: tally.different > 0 && "failed" }, tally.different)],
    tally.unsteady > 0 && ["Near ties", tally.unsteady],
    tally.exactness ? ["Exactness", tally.exactness] : tally.largest_difference !== null && ["Largest difference", `${rounded(tally.largest_difference)} of the largest value`],
    tally.skipped > 0 && ["Skipped", `${tally.skipped}, since ${tally.last_skipped_because}`],
  ];
  return section("Spot checks", table(null, rows.filter(Boolean)), tally.last_finding && warning("Last finding: ", tally.last_finding));
}

function accuracy({ stated, chosen, summary, samples, tried }) {
  const [[measure, figure]] = Object.entries(stated);
  const rows = tried.map((rung) => [rung.precision, rung.speed === null ? "" : `${rung.speed.toFixed(1)} × FP32`,
    rung[measure] === null ? "" : String(Number(rung[measure].toPrecision(5))), rung.precision === chosen ? "serves" : rung.objection ?? "slower"]);
  return section(`Accuracy: ${measure} ${figure}`, rows.length > 0 && table(["Precision", "Speed", measure, "Outcome"], rows),
    note(samples ? `It serves in ${chosen}. Each precision was judged on ${counted(samples, "sample")}.` : summary));
}

function steps(runtime, { inference_stats: whole, node_stats: nodes }) {
  const mean = ({ count, ns }) => milliseconds(count ? ns / count / 1e6 : null);
  const row = (title, { queue, compute_infer: ran }) => [title, ran.count.toLocaleString("en"), mean(queue), mean(ran)];
  const rows = runtime.nodes ? nodes.map((node) => row(node.name, node)) : [row(runtime.backend, whole)];
  const operations = (runtime.operations ?? []).toSorted((a, b) => b.microseconds - a.microseconds).slice(0, SLOWEST_OPERATIONS);
  return section("Time per step",
    rows.length > 0 && table(["Step", "Calls", "Mean wait", "Mean run"], rows),
    note(`Since the server started, version ${runtime.version} has answered ${counted(whole.success.count, "request")}`,
      whole.success.count > 0 && `, in a mean time of ${mean(whole.success)}`, "."),
    operations.length > 0 && html("details", {}, html("summary", {}, "The slowest operations"),
      table(["Operation", "Type", "Time"], operations.map(({ name, type, microseconds }) => [name, type, milliseconds(microseconds / 1000)]))));
}

function ports(runtime) {
  const rows = ["input", "output"].flatMap((side) => runtime[`${side}s`].map((port) =>
    [port.name, side, port.datatype === "INVALID" ? "any" : port.datatype, `${port.partial_shape} ${port.layout}`]));
  const none = note(runtime.task ? "It takes requests only on the OpenAI-style routes." : "The code declares none.");
  return section("Inputs and outputs", rows.length ? table(["Name", "Side", "Datatype", "Shape"], rows) : none);
}

function inEffect(runtime, version) {
  const verdict = version?.verification ?? "none, since there is no reference to compare it with";
  const facts = [
    ["Version", runtime.version],
    ["Engine", `${runtime.backend}, because ${runtime.backend_reason}`],
    ...(runtime.nodes ? [] : [
      ["Device", runtime.execution_devices.join(", ")],
      ["Precision", runtime.precision],
      ["Verification", html("span", { class: runtime.verification?.status === "differs" && "failed" }, verdict)],
      ["At once", counted(runtime.slots, "call")],
      ["Batching", runtime.dynamic_batching ? `up to ${runtime.dynamic_batching.max_batch_size} rows` : !runtime.task && "off"],
    ]),
  ];
  return section("In effect", table(null, facts.filter(([, value]) => value)),
    folded(`The task ${runtime.task?.name}`, runtime.task ?? {}), folded("The engine's properties", runtime.properties));
}

function folded(title, values) {
  const rows = Object.entries(values).map(([key, value]) => [key, written(value)]);
  return rows.length > 0 && html("details", { "data-key": title }, html("summary", {}, title), table(null, rows));
}
