// All that is shown of one model.

import { Charts } from "./charts.js";
import { html, section, table } from "./dom.js";
import { RequestForm } from "./form.js";
import { drawGraph } from "./graph.js";
import { get, modelPath } from "./server.js";

export class ModelPage {
  #summary = html("div");
  #graph = html("div");
  #trial = html("div");
  #details = html("div");
  #charts = new Charts();
  #form = null;
  #shown = new Map();

  constructor(name, main) {
    this.name = name;
    main.replaceChildren(html("h2", {}, name), this.#summary, this.#charts.element, this.#graph, this.#trial, this.#details);
  }

  leave() {
    this.#form?.stop();
  }

  async update(status, state) {
    const path = modelPath(this.name);
    // It may have been unloaded since the status was read, which the next poll will show.
    const known = state === "ready" && await describe(path).catch(() => null);
    const [runtime, config, statistics] = known || [];
    this.#charts.element.hidden = !runtime;
    if (runtime) this.#charts.add(statistics.model_stats);
    const sleeps = Boolean(known) && !runtime?.loaded;

    this.#fill(this.#summary, [status, runtime?.backend, runtime?.execution_devices, runtime?.warnings, sleeps], () => summary(status, runtime, sleeps));
    this.#fill(this.#graph, runtime?.nodes, () => runtime?.nodes && section("Graph", drawGraph(runtime)));
    this.#fill(this.#details, runtime && { ...runtime, operations: null }, () => runtime && details(runtime));
    const streams = Boolean(config?.model_transaction_policy?.decoupled);
    this.#fill(this.#trial, runtime && [runtime.inputs, runtime.labels, streams], () => {
      this.leave();
      this.#form = runtime && new RequestForm(this.name, runtime, streams);
      return this.#form?.element;
    });
  }

  // A part is rebuilt only when what it shows has changed, so typing and open lists survive a poll.
  #fill(part, facts, build) {
    const key = JSON.stringify(facts ?? null);
    if (this.#shown.get(part) === key) return;
    this.#shown.set(part, key);
    part.replaceChildren(...[build()].flat().filter(Boolean));
  }
}

// A model that has never been loaded has nothing to show, and asking for its config would load it.
async function describe(path) {
  const runtime = await get(`${path}/runtime`);
  return runtime.inputs ? [runtime, ...await Promise.all([get(`${path}/config`), get(`${path}/stats`)])] : [];
}

function summary({ model_version_status: versions, error }, runtime, sleeps) {
  const current = versions.filter((each) => each.state !== "END");
  const states = (current.length ? current : versions.slice(-1)).map((each) => {
    const state = each.status.error_code !== "OK" ? "failed" : each.state === "END" ? "unloaded" : each.state.toLowerCase();
    return `version ${each.version} ${state}`;
  });
  const place = runtime && [runtime.backend, runtime.execution_devices.join(", ")].filter(Boolean).join(" on ");
  const failures = current.filter((each) => each.status.error_message !== "OK").map((each) => `Version ${each.version}: ${each.status.error_message}`);
  return [
    html("p", { class: "note" }, [...states, sleeps ? "loads when it is called" : place].filter(Boolean).join(" · ")),
    ...[error, ...failures].filter(Boolean).map((text) => html("p", { class: "failure" }, text)),
    ...(runtime?.warnings ?? []).map((text) => html("p", { class: "note" }, `Warning: ${text}`)),
  ];
}

function details(runtime) {
  const ports = ["input", "output"].flatMap((side) =>
    runtime[`${side}s`].map((port) => [side, port.name, port.datatype === "INVALID" ? "any" : port.datatype, `${port.partial_shape} ${port.layout}`]));
  const batching = runtime.dynamic_batching ? `up to ${runtime.dynamic_batching.max_batch_size} rows` : "off";
  const facts = [["Backend", `${runtime.backend}, because ${runtime.backend_reason}`]];
  if (!runtime.nodes) facts.push(["Device", runtime.execution_devices.join(", ")], ["At once", runtime.slots], ["Batching", batching]);
  const properties = Object.entries(runtime.properties).map(([key, value]) => [key, typeof value === "object" ? JSON.stringify(value) : value]);
  return html("div", { class: "columns" },
    section("Ports", ports.length ? table(["", "Name", "Datatype", "Shape"], ports) : html("p", { class: "note" }, "The code declares none.")),
    section("In effect", table(null, facts),
      properties.length > 0 && html("details", {}, html("summary", {}, `${properties.length} properties`), table(null, properties))));
}
