// The form's field for each kind of input. `read` gives a tensor, or throws with what is wrong.
// A tensor has `data`, which is JSON as text so that no digit is lost on the way, or else `files`.

import { html } from "./dom.js";

const MOST_SAMPLE_VALUES = 64;
const label = (port, hint, ...children) =>
  html("label", {}, port.name, " ", html("small", {}, `${port.datatype} ${port.partial_shape}, ${hint}`), ...children);

export function fieldFor(port) {
  if (port.datatype === "BYTES") return textField(port);
  return port.shape.length === 4 ? imageField(port) : valuesField(port);
}

// JSON as the server has it: with NaN and the infinities, and with integers past 2^53 kept as they were written.
export function parseExactly(text) {
  const quoted = text.replace(/"(?:[^"\\]|\\.)*"|(NaN|-?Infinity|(?<![\d.])-?\d{16,}(?![\d.eE]))/g, (whole, number) => (number ? `{"exactly":"${number}"}` : whole));
  return JSON.parse(quoted);
}

function textField(port) {
  const area = html("textarea", { rows: 3 }, "some text");
  const read = () => {
    const lines = port.shape.length ? area.value.replace(/\n$/, "").split("\n") : [area.value];
    const shape = port.shape.map((_, axis) => (axis ? 1 : lines.length));
    return { name: port.name, datatype: "BYTES", shape, data: JSON.stringify(lines) };
  };
  return { element: label(port, "an element on each line", area), read };
}

function valuesField(port, withSample = true) {
  const sizes = port.shape.map((size) => (size < 0 ? 1 : size));
  const isSmall = withSample && sizes.reduce((a, b) => a * b, 1) <= MOST_SAMPLE_VALUES;
  const sample = sizes.reduceRight((inner, size) => (isSmall ? Array(size).fill(inner) : inner), port.datatype === "BOOL" || 1);
  const area = html("textarea", { rows: 3, spellcheck: false, placeholder: "[[1, 2], [3, 4]]" }, isSmall ? JSON.stringify(sample).replaceAll(",", ", ") : "");
  const read = () => {
    let values;
    try {
      values = parseExactly(area.value);
    } catch (error) {
      throw new Error(`${port.name} is not JSON: ${error.message}`);
    }
    const shape = [];
    for (let inner = values; Array.isArray(inner); inner = inner[0]) shape.push(inner.length);
    const data = shape.length ? area.value.trim() : `[${area.value.trim()}]`;
    // One row will do for a batch.
    while (shape.length < port.shape.length) shape.unshift(1);
    return { name: port.name, datatype: port.datatype, shape, data };
  };
  return { element: label(port, "as JSON", area), read, isEmpty: () => !area.value.trim() };
}

function imageField(port) {
  const preview = html("img", { alt: "", hidden: "" });
  const show = () => {
    URL.revokeObjectURL(preview.src);
    preview.hidden = !chooser.files.length;
    if (chooser.files.length) preview.src = URL.createObjectURL(chooser.files[0]);
  };
  const chooser = html("input", { type: "file", accept: "image/*", multiple: "", change: show });
  const zone = label(port, "drop an image here", chooser, preview);
  zone.className = "drop";
  zone.addEventListener("dragover", (event) => event.preventDefault());
  zone.addEventListener("drop", (event) => {
    event.preventDefault();
    chooser.files = event.dataTransfer.files;
    show();
  });
  const values = valuesField(port, false);
  const other = html("details", {}, html("summary", {}, "or values"), values.element);
  const read = () => {
    if (other.open && !values.isEmpty()) return values.read();
    if (!chooser.files.length) throw new Error(`Choose an image for ${port.name}`);
    return { name: port.name, datatype: "BYTES", shape: [chooser.files.length], files: [...chooser.files] };
  };
  return { element: html("div", {}, zone, other, html("p")), read };
}

// For code and graphs that do not say what they take.
export function tensorsField(ports) {
  const samples = (ports.length ? ports : [{ name: "x" }]).map(({ name }) => ({ name, datatype: "BYTES", shape: [1], data: ["some text"] }));
  const area = html("textarea", { rows: 5, spellcheck: false }, `[\n${samples.map((each) => ` ${JSON.stringify(each)}`).join(",\n")}\n]`);
  const read = () => {
    const tensors = parseExactly(area.value);
    if (!Array.isArray(tensors)) throw new Error("Expected an array of inputs");
    return tensors.map((tensor) => ({ ...tensor, data: JSON.stringify(tensor.data ?? null).replace(/\{"exactly":"([^"]*)"\}/g, "$1") }));
  };
  return { element: html("label", {}, "inputs ", html("small", {}, "as in a KServe request"), area), read };
}
