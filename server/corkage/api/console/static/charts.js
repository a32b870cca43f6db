// Draws rates and times over the last minute. A line breaks wherever nothing is known.

import { html, svg } from "./dom.js";
import { meanMilliseconds, now, periodOf, WINDOW_SECONDS } from "./traffic.js";
import { milliseconds, rounded } from "./wording.js";

const HEIGHT = 30;
const rate = (value) => (value === null ? "–" : rounded(value));
const CHARTS = [
  ["Requests per second", "Those that succeeded.", rate, (each) => each.succeeded / each.seconds],
  ["Mean time in the server", "From a decoded request to its answer, without the network.", milliseconds, (each) => meanMilliseconds(each, "succeeded")],
  ["Mean wait in the queue", "Before a model or a graph's step could start.", milliseconds, (each) => meanMilliseconds(each, "queued")],
  ["Failures per second", "Refused, failed or cancelled.", rate, (each) => each.failed / each.seconds],
];

export const drawCharts = (intervals) => html("div", { class: "charts" }, CHARTS.map((each) => chart(intervals, ...each)));

function chart(intervals, title, meaning, write, measure) {
  const known = intervals.map((each) => ({ ...each, value: measure(each) })).filter(({ value }) => value !== null);
  const peak = known.length ? Math.max(...known.map(({ value }) => value)) : null;
  const start = now() - WINDOW_SECONDS;
  const point = (time, value) => `${(time - start).toFixed(2)},${(HEIGHT - 1 - ((HEIGHT - 3) * value) / (peak || 1)).toFixed(2)}`;
  const lines = stretches(known).map((stretch) => {
    const [first, last] = [stretch[0], stretch.at(-1)];
    const points = [point(first.from, first.value), ...stretch.map(({ to, value }) => point(to, value))];
    const area = [point(first.from, 0), ...points, point(last.to, 0)];
    return [svg("polygon", { points: area.join(" ") }), svg("polyline", { points: points.join(" ") })];
  });
  return html("figure", {},
    html("figcaption", {}, title),
    html("strong", {}, write(known.find(({ isLatest }) => isLatest)?.value ?? null)),
    svg("svg", { viewBox: `0 0 ${WINDOW_SECONDS} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true }, lines),
    html("small", { class: "peak" }, peak !== null && `Peak in ${periodOf(intervals)}: ${write(peak)}`),
    html("small", {}, meaning));
}

function stretches(intervals) {
  const found = [];
  for (const interval of intervals) {
    if (found.at(-1)?.at(-1).to === interval.from) found.at(-1).push(interval);
    else found.push([interval]);
  }
  return found;
}
