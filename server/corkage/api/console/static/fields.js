// The field for each kind of input. Its `read` gives a tensor with nested `data` or with `files`, or throws with what is wrong.

import { field, html } from "./dom.js";
import { asJson, parseExactly } from "./exact_json.js";
import { fileChooser } from "./file_chooser.js";
import { countOf } from "./tensors.js";

const MOST_SAMPLE_VALUES = 256;
const SAMPLE_VALUES = { BOOL: true, BYTES: "some text", INVALID: "some text" };
const portField = (port, hint, control) => field(port.name, `${port.datatype} ${port.sizes}, ${hint}`, control);
const sampleShape = (port) => port.shape.map((size) => (size < 0 ? 1 : size));
const couldTakeImages = ({ shape }) => shape.length === 4 && [shape[1], shape[3]].some((channels) => [1, 3, 4, -1].includes(channels));

export function fieldFor(port) {
  if (port.datatype !== "BYTES") return couldTakeImages(port) ? imageField(port) : valuesField(port);
  return port.shape.slice(1).every((size) => size === 1) ? linesField(port) : valuesField(port);
}

// A large input gets no sample values, since nobody could read or edit them.
export function sampleOf(port) {
  const shape = port.datatype === "INVALID" ? [1] : sampleShape(port);
  const value = SAMPLE_VALUES[port.datatype] ?? 1;
  const data = countOf(shape) > MOST_SAMPLE_VALUES ? [] : shape.reduceRight((inner, size) => Array(size).fill(inner), value);
  return { name: port.name, datatype: port.datatype === "INVALID" ? "BYTES" : port.datatype, shape, data };
}

export function parseTyped(text, what) {
  if (!text.trim()) throw new Error(`Enter the values of ${what}.`);
  try {
    return parseExactly(text);
  } catch (error) {
    throw new Error(`${what} is not JSON: ${error.message}`);
  }
}

export const linesOf = (area) => area.value.replace(/\n$/, "").split("\n");

function linesField(port) {
  const area = html("textarea", { rows: 3, "data-key": `lines of ${port.name}` }, [sampleOf(port).data].flat(Infinity).join("\n"));
  const nested = (line) => port.shape.slice(1).reduce((inner) => [inner], line);
  const read = () => tensorOf(port, port.shape.length ? linesOf(area).map(nested) : area.value);
  return { element: portField(port, port.shape.length ? "one text on each line" : "one text", area), read };
}

function valuesField(port, hasSample = true) {
  const { data } = sampleOf(port);
  const area = html("textarea", { rows: 3, spellcheck: "false", placeholder: "[[1, 2], [3, 4]]", "data-key": `values of ${port.name}` },
    hasSample && data.length !== 0 && asJson(data));
  const read = () => tensorOf(port, parseTyped(area.value, port.name));
  return { element: portField(port, "as JSON", area), read, isEmpty: () => !area.value.trim() };
}

function tensorOf({ name, datatype, shape: declared }, data) {
  const shape = [];
  for (let inner = data; Array.isArray(inner); inner = inner[0]) shape.push(inner.length);
  // One row will do for a batch.
  return shape.length < declared.length ? tensorOf({ name, datatype, shape: declared }, [data]) : { name, datatype, shape, data };
}

function imageField(port) {
  const chooser = fileChooser(port.name, `${port.datatype} ${port.sizes}, drop images here`, "image/*", { takesSeveral: true });
  const values = valuesField(port, false);
  const other = html("details", { toggle: () => other.dispatchEvent(new Event("input", { bubbles: true })) }, html("summary", {}, "or values"), values.element);
  function read({ isSample }) {
    if (other.open && !values.isEmpty()) return values.read();
    const files = chooser.files(isSample && "image.jpg");
    if (!files.length) throw new Error(`Choose an image for ${port.name}.`);
    return { name: port.name, datatype: "BYTES", shape: [files.length], files };
  }
  return { element: html("div", { class: "image-field" }, chooser.element, other), read };
}
