// The forms for the tasks that name what is in a text or an image.

import { field, html, note, svg, table } from "./dom.js";
import { asJson, asPython } from "./exact_json.js";
import { fileChooser } from "./file_chooser.js";
import { modelPath } from "./server.js";
import { toolbar } from "./sharing.js";
import { curlWithForm, curlWithJson, hubProgram } from "./snippets.js";

const MOST_CLASSES = 20;
const scoreOf = ({ score }) => score.toFixed(4);
const saving = (title, reply) => toolbar(title, () => JSON.stringify(reply), "answer.json");
const classTable = (classes) => table(["Class", "Score"], classes.slice(0, MOST_CLASSES).map((each) => [each.label, scoreOf(each)]));

export const textClassesForm = () => textForm("text_classification", "A lovely, lively wine.", ([classes]) => [saving("The best comes first.", classes), classTable(classes)]);

export const entitiesForm = () => textForm("token_classification", "Marie Curie moved from Warsaw to Paris.", (entities, text) => [
  saving("Entities", entities),
  html("p", { class: "entities" }, marked(text, entities)),
  entities.length ? table(["Words", "Kind", "Score"], entities.map((each) => [each.word, each.entity_group, scoreOf(each)])) : note("It has found none."),
]);

export const imageClassesForm = () => imageForm("image_classification", (classes) => [saving("The best comes first.", classes), classTable(classes)]);

export const objectsForm = () => imageForm("object_detection", async (objects, file) => [
  saving("Objects", objects),
  await boxed(file, objects),
  objects.length ? table(["Object", "Score", "Box"], objects.map((each) => [each.label, scoreOf(each), Object.values(each.box).join(", ")])) : note("It has found none."),
]);

function textForm(task, example, draw) {
  const area = html("textarea", { rows: 3 }, example);
  return {
    element: field("Text", "", area),
    request(target) {
      const [path, body] = [`${modelPath(target)}/infer`, { inputs: area.value }];
      const python = () => hubProgram(path, `${task}(${asPython(body.inputs)})`);
      return { path, options: () => ({ body: asJson(body) }), curl: () => curlWithJson(path, body), python, sent: body.inputs };
    },
    show: showing(draw),
  };
}

function imageForm(task, draw) {
  const image = fileChooser("Image", "drop a JPEG, PNG, WebP, TIFF or BMP file here", "image/*");
  return {
    element: image.element,
    request(target, { isSample }) {
      const [[file], path, body] = [image.files(isSample && "photo.jpg"), `${modelPath(target)}/infer`, new FormData()];
      if (!file) throw new Error("Choose an image.");
      body.append("image", file);
      const python = () => hubProgram(path, `${task}(${asPython(`./${file.name}`)})`);
      return { path, options: () => ({ body }), curl: () => curlWithForm(path, [["image", file]]), python, sent: file };
    },
    show: showing(draw),
  };
}

const showing = (draw) => async (response, answer, outcome, sent) => answer.append(...await draw(await response.json(), sent));

// The server counts whole characters, and JavaScript would count some of them twice.
function marked(text, entities) {
  const letters = [...text];
  const between = (start, end) => letters.slice(start, end).join("");
  const parts = entities.map((each, index) =>
    [between(entities[index - 1]?.end ?? 0, each.start), html("mark", { title: each.entity_group }, between(each.start, each.end))]);
  return [parts, between(entities.at(-1)?.end ?? 0)];
}

async function boxed(file, objects) {
  const picture = html("img", { src: URL.createObjectURL(file), alt: file.name });
  // A browser cannot show every kind of file that the server reads.
  if (!await picture.decode().then(() => true, () => false)) return "";
  const [width, height] = [picture.naturalWidth, picture.naturalHeight];
  const boxes = objects.map(({ label, box: { xmin, ymin, xmax, ymax } }) =>
    svg("rect", { x: xmin, y: ymin, width: xmax - xmin, height: ymax - ymin }, svg("title", {}, label)));
  return html("div", { class: "boxed" }, picture, svg("svg", { viewBox: `0 0 ${width} ${height}` }, boxes));
}
