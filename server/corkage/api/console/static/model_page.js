// The page of one model: its state, the choice of a version, a trial, and what the server says of that version.

import { drawCharts } from "./charts.js";
import { failure, html, note, patch, warning } from "./dom.js";
import { drawFacts } from "./model_facts.js";
import { call, get, modelPath } from "./server.js";
import { Trial } from "./trial.js";
import { percent, stateBadge } from "./wording.js";

export class ModelPage {
  #name;
  #redraw;
  #heading = html("div", { class: "heading" });
  #version = html("select", { change: () => this.#redraw() });
  #problems = html("div");
  #charts = html("div");
  #loadingNote = html("p", { role: "status" });
  #loading = html("section", { hidden: "" },
    note("This version loads when it is called, and its inputs are not known until then."),
    html("button", { click: () => this.#load() }, "Load it now"), this.#loadingNote);
  #trial = new Trial(() => this.#target());
  #facts = html("div", { class: "facts" });
  #details = null;
  #detailsProblem = null;
  #beingFetched = new Set();

  constructor(name, redraw) {
    [this.#name, this.#redraw] = [name, redraw];
    const top = html("div", { class: "title" }, this.#heading, html("label", {}, "Version ", this.#version));
    this.element = html("div", { class: "page" }, top, this.#problems, this.#charts, this.#loading, this.#trial.element, this.#facts);
  }

  stopStream() {
    this.#trial.stopStream();
  }

  async fetchDetails() {
    const target = this.#target();
    // Only one question about a version is under way at a time, however slowly the server answers.
    if (this.#beingFetched.has(target.version)) return;
    this.#beingFetched.add(target.version);
    let [details, problem] = [null, null];
    try {
      const [runtime, statistics] = await Promise.all(["runtime", "stats"].map((what) => get(`${modelPath(target)}/${what}`)));
      details = { runtime, statistics: statistics.model_stats.find(({ version }) => version === runtime.version) };
    } catch (error) {
      // These two mean that the version is not served, and the overview says why.
      if (error.status !== 404 && error.status !== 400) problem = error.message;
    }
    this.#beingFetched.delete(target.version);
    if (target.version === this.#target().version) [this.#details, this.#detailsProblem] = [details, problem];
  }

  draw(model, traffic, isStale) {
    const { runtime, statistics } = this.#details ?? {};
    const version = model.versions.find(({ number }) => String(number) === runtime?.version);
    patch(this.#heading, html("h2", { tabindex: -1 }, model.name), stateBadge(model.state, isStale));
    this.#drawChoices(model);
    patch(this.#problems, model.failures.map((text) => failure(text)), model.warnings.map((text) => warning(text)));
    const intervals = traffic.of(model.name);
    patch(this.#charts, (model.default_version || intervals.some((each) => each.succeeded)) && drawCharts(intervals));
    this.#loading.hidden = !version || version.has_known_ports;
    // The trial stays as it is while the version is away, as during a restart.
    if (runtime?.inputs && version?.has_known_ports) this.#trial.offer(runtime, version.is_streaming);
    patch(this.#facts, this.#detailsProblem && failure("The details of this version cannot be read: ", this.#detailsProblem),
      drawFacts(model, version, runtime, statistics));
  }

  #target() {
    return { name: this.#name, version: this.#version.value };
  }

  #drawChoices({ versions, default_version: defaultVersion, has_weights: hasWeights }) {
    const [chosen, served] = [this.#version.value, versions.filter(({ state }) => state === "available")];
    const shares = served.filter(({ share }) => share).map(({ number, share }) => `${percent(share)} to ${number}`);
    const choices = new Map([
      ["", hasWeights ? `by weight (${shares.join(", ")})` : `default${defaultVersion ? ` (${defaultVersion})` : ""}`],
      ...served.flatMap(({ number, labels }) => labels.map((label) => [label, `${label} (${number})`])),
      ...served.map(({ number }) => [String(number), String(number)]),
    ]);
    // A choice is never changed behind the reader's back, since the next answer would come from another version.
    if (!choices.has(chosen)) choices.set(chosen, `${chosen} (not served)`);
    patch(this.#version, [...choices].map(([value, text]) => html("option", { value, "data-key": value }, text)));
    if (this.#version.value !== chosen) this.#version.value = chosen;
  }

  // Asking for a version's metadata loads it.
  async #load() {
    patch(this.#loadingNote, "Loading…");
    const outcome = await call(modelPath(this.#target())).then(() => null, (error) => html("span", { class: "failed" }, error.message));
    patch(this.#loadingNote, outcome);
    this.#redraw();
  }
}
