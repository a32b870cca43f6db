// Shows one output: its pictures or its top classes, and its values with a line for each row.

import { html, note, quietButton, table, warning } from "./dom.js";
import { saveButton, toolbar } from "./sharing.js";
import { countOf, nestedJson } from "./tensors.js";
import { counted } from "./wording.js";

const [FIRST_VALUES, TOP_CLASSES, MOST_RANKED_ROWS] = [2000, 5, 100];
// A shorter row can be read at a glance, and is ranked only if the model names its classes.
const FEWEST_UNNAMED_CLASSES = 10;
const HOLDS_VECTORS = /embed|hidden|pool|feature/i;
const PICTURE_STARTS = { png: /^\x89PNG\r\n/, jpeg: /^\xff\xd8\xff/, gif: /^GIF8[79]a/, webp: /^RIFF.{4}WEBP/s };

export function drawOutput(output, labels) {
  const { name, datatype, shape, values } = output;
  const title = [name, " ", html("small", {}, `${datatype} (${shape})`)];
  // Handlers often give a file as a row of UINT8.
  const files = values instanceof Uint8Array ? [values] : values[0] instanceof Uint8Array ? values : [];
  const pictures = files.map((bytes, index) => drawPicture(bytes, files.length > 1 ? `${name}-${index}` : name)).filter(Boolean);
  return html("div", { class: "output" },
    toolbar(title, () => nestedJson(output), `${name}.json`),
    pictures,
    topClasses(output, labels),
    (!pictures.length || pictures.length < files.length) && drawValues(output));
}

export function drawPicture(bytes, name) {
  const start = String.fromCharCode(...bytes.subarray(0, 12));
  const kind = Object.keys(PICTURE_STARTS).find((each) => PICTURE_STARTS[each].test(start));
  if (!kind) return null;
  const file = new Blob([bytes], { type: `image/${kind}` });
  return html("div", { class: "picture" }, html("img", { src: URL.createObjectURL(file), alt: name }), saveButton(() => file, `${name}.${kind}`));
}

function drawValues({ shape, values, textOf, isOnePiece }) {
  if (!values.length) return note("It is empty.");
  // A row runs along the last axis that has more than one value, unless that is the first of several.
  const rowAxis = shape.length > 1 ? Math.max(1, shape.findLastIndex((size) => size > 1)) : 0;
  const width = isOnePiece ? 1 : countOf(shape.slice(rowAxis));
  const placeOf = (row) => shape.slice(0, rowAxis).map((size, axis) => Math.floor(row / countOf(shape.slice(axis + 1, rowAxis))) % size);
  const [text, rest] = [html("pre", { tabindex: 0 }), html("div", { class: "toolbar" })];
  function show(count) {
    const lines = [];
    for (let start = 0; start < count; start += width) {
      const row = Array.from(values.slice(start, Math.min(start + width, count)), (value) => textOf(value)).join(", ");
      lines.push(rowAxis && !isOnePiece ? `[${placeOf(start / width)}] ${row}` : row);
    }
    text.textContent = lines.join("\n");
    const more = Math.min(10 * count, values.length);
    const button = quietButton(more < values.length ? "Show more" : "Show all", () => show(more));
    rest.replaceChildren(...(count < values.length ? [note(`These are the first ${count.toLocaleString("en")} of ${counted(values.length, "value")}.`), button] : []));
  }
  show(Math.min(FIRST_VALUES, values.length));
  return [text, rest];
}

// `labels` is undefined for a model that names no classes. An empty list means that the scores must not be ranked.
function topClasses({ name, datatype, shape, values, textOf }, labels) {
  const sizes = (shape.length > 1 ? shape.slice(1) : shape).filter((size) => size !== 1);
  const [width] = sizes;
  if (!/^(FP|BF)/.test(datatype) || sizes.length !== 1 || !values.length || labels?.length === 0) return null;
  const isNamed = labels?.length === width;
  if (!isNamed && (shape.length < 2 || width < FEWEST_UNNAMED_CLASSES || HOLDS_VECTORS.test(name))) return null;
  const rowCount = values.length / width;
  const rows = Array.from({ length: Math.min(rowCount, MOST_RANKED_ROWS) }, (_, row) => values.slice(row * width, (row + 1) * width));
  if (rows.some((scores) => scores.some((score) => Number.isNaN(Number(score))))) return warning("The classes cannot be ranked, since a score is NaN.");
  const tables = rows.map((scores, row) => table([rowCount > 1 ? `Top classes of row ${row}` : "Top classes", "Score"],
    highest(scores).map((index) => [isNamed ? labels[index] : `class ${index}`, textOf(scores[index])])));
  return [
    html("div", { class: "classes" }, tables),
    rowCount > rows.length && note(`Only the first ${rows.length} of ${counted(rowCount, "row")} are ranked here.`),
    !isNamed && (labels ? warning(`The model has ${counted(labels.length, "label")}, which do not fit ${width} scores.`)
      : note("The model has no labels, so these are the places of the highest values.")),
  ];
}

function highest(scores) {
  const best = [];
  scores.forEach((score, index) => {
    const place = best.findLastIndex((other) => Number(scores[other]) >= Number(score)) + 1;
    if (place < TOP_CLASSES) best.splice(place, 0, index);
    best.length = Math.min(best.length, TOP_CLASSES);
  });
  return best;
}
