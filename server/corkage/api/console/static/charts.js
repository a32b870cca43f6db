// Rate, latency and queue over the last minute, from the differences between the server's counters.

import { html, svg } from "./dom.js";

const POINTS = 60;
const meanMilliseconds = ({ count, ns }) => (count ? ns / count / 1e6 : null);
const CHARTS = [
  ["Requests per second", "", (change) => change.success.count / change.seconds],
  ["Latency", " ms", (change) => meanMilliseconds(change.success)],
  ["Wait in the queue", " ms", (change) => meanMilliseconds(change.queue)],
  ["Failures per second", "", (change) => change.fail.count / change.seconds],
];
const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export class Charts {
  element = html("div", { class: "charts" });
  #last = null;
  #changes = [];

  add(versions) {
    const now = { seconds: performance.now() / 1000, versions: versions.map((each) => each.version).join() };
    const change = { seconds: now.seconds - this.#last?.seconds };
    for (const kind of ["success", "fail", "queue"]) {
      const total = (key) => versions.reduce((sum, each) => sum + each.inference_stats[kind][key], 0);
      now[kind] = { count: total("count"), ns: total("ns") };
      change[kind] = { count: now[kind].count - this.#last?.[kind].count, ns: now[kind].ns - this.#last?.[kind].ns };
    }
    // Counters do not compare across a change of versions, or a restart.
    if (this.#last?.versions === now.versions && change.success.count >= 0) this.#changes = [...this.#changes, change].slice(-POINTS);
    this.#last = now;
    this.element.replaceChildren(...CHARTS.map(([title, unit, measure]) => chart(title, unit, this.#changes.map(measure))));
  }
}

function chart(title, unit, values) {
  const highest = Math.max(...values, 0);
  const points = values.map((value, index) => `${POINTS - values.length + index},${29 - (27 * value) / (highest || 1)}`);
  const latest = values.at(-1) ?? null;
  return html("figure", {},
    html("figcaption", {}, title),
    html("strong", {}, latest === null ? "–" : rounded(latest) + unit),
    svg("svg", { viewBox: `0 0 ${POINTS - 1} 30`, preserveAspectRatio: "none", "aria-hidden": true },
      svg("polygon", { points: [`${POINTS - values.length},30`, ...points, `${POINTS - 1},30`].join(" ") }),
      svg("polyline", { points: points.join(" ") })),
    html("small", {}, `peak ${rounded(highest)}${unit} in the last minute`));
}
