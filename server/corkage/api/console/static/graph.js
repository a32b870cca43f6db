// Draws a graph from left to right, with each node one column past the last that it reads from.

import { html, svg } from "./dom.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [132, 46, 182, 70];
const shortened = (text) => (text.length > 19 ? `${text.slice(0, 18)}…` : text);

export function drawGraph({ nodes, graph_inputs: inputs, graph_outputs: outputs }) {
  const writers = new Map();
  const boxes = [];
  function place(kind, title, subtitle, reads, writes, lastColumn = 0) {
    const sources = [...new Set(reads.map((stream) => writers.get(stream)))];
    const column = Math.max(lastColumn, ...sources.map((source) => source.column + 1));
    const box = { kind, title, subtitle, sources, column, row: boxes.filter((other) => other.column === column).length };
    boxes.push(box);
    for (const stream of writes) writers.set(stream, box);
  }
  for (const [name, stream] of Object.entries(inputs)) place("port", name, "input", [], [stream]);
  for (const node of nodes) {
    const subtitle = (node.model ?? node.handler) + (node.demultiplies ? ", splits" : "");
    place(node.model ? "model" : "python", node.name, subtitle, Object.values(node.inputs), Object.values(node.outputs));
  }
  const end = Math.max(...boxes.map((box) => box.column)) + 1;
  for (const [name, stream] of Object.entries(outputs)) place("port", name, "output", [stream], [], end);

  const left = (box) => 2 + box.column * ACROSS;
  const middle = (box) => 2 + box.row * DOWN + HEIGHT / 2;
  function edge(source, box) {
    const [x1, y1, x2, y2] = [left(source) + WIDTH, middle(source), left(box) - 2, middle(box)];
    // One that passes other columns runs in the gap below their boxes.
    const lane = Math.min(y1, y2) + DOWN / 2 + (source.column % 2 ? 4 : -4);
    const path = box.column - source.column === 1
      ? `M${x1} ${y1}C${x1 + 25} ${y1} ${x2 - 25} ${y2} ${x2} ${y2}`
      : `M${x1} ${y1}C${x1 + 25} ${y1} ${x1 + 15} ${lane} ${x1 + 45} ${lane}H${x2 - 45}C${x2 - 20} ${lane} ${x2 - 30} ${y2} ${x2} ${y2}`;
    return svg("path", { d: path, "marker-end": "url(#arrow)" });
  }
  const size = { width: end * ACROSS + WIDTH + 4, height: Math.max(...boxes.map(middle)) + DOWN / 2 + 8 };
  return html("div", { class: "drawing" }, svg("svg", { ...size, role: "img", "aria-label": "The nodes and streams of the graph" },
    svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" }, svg("path", { d: "M0 0L8 4L0 8z" })),
    boxes.flatMap((box) => box.sources.map((source) => edge(source, box))),
    boxes.map((box) => svg("g", { class: box.kind, transform: `translate(${left(box)} ${middle(box) - HEIGHT / 2})` },
      svg("title", {}, `${box.title}: ${box.subtitle}`),
      svg("rect", { width: WIDTH, height: HEIGHT, rx: box.kind === "port" ? HEIGHT / 2 : 6 }),
      svg("text", { x: WIDTH / 2, y: 20 }, shortened(box.title)),
      svg("text", { x: WIDTH / 2, y: 36 }, shortened(box.subtitle))))));
}
