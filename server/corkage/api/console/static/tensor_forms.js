// The two forms for a KServe request: a field for each input, and the whole request as JSON.

import { field, html } from "./dom.js";
import { asJson } from "./exact_json.js";
import { fieldFor, parseTyped, sampleOf } from "./fields.js";
import { modelPath } from "./server.js";
import { curlWithForm, curlWithJson, sdkProgram } from "./snippets.js";
import { showStream } from "./stream_view.js";
import { drawOutput } from "./tensor_view.js";
import { decodeResponse, encodeRequest } from "./tensors.js";

const CLASS_NAMES = "corkage_class_names";
// KServe's JSON has even a scalar's value in a list.
const withListedData = (input) => (input.files || Array.isArray(input.data) ? input : { ...input, data: [input.data] });

export function fieldsForm(ports, isStreaming) {
  const fields = ports.map(fieldFor);
  const read = (options) => fields.map((each) => each.read(options));
  function request(target, options) {
    const inputs = read(options);
    const sent = inference(target, { inputs: inputs.map(withListedData) }, isStreaming);
    // The plain forms of the route are shorter than KServe's, and can carry any output.
    const asFormFields = ({ name, datatype, data, files }) =>
      (files ?? (datatype === "BYTES" ? [data].flat(Infinity) : [asJson(data)])).map((value) => [name, value]);
    const curl = () => (inputs.some(({ files }) => files)
      ? curlWithForm(sent.path, inputs.flatMap(asFormFields))
      : curlWithJson(sent.path, Object.fromEntries(inputs.map(({ name, data }) => [name, data]))));
    return { ...sent, curl, python: () => sdkProgram(target, { inputs }, { isStreaming, namesTypes: false }) };
  }
  return { element: html("div", {}, fields.map((each) => each.element)), read, request, show: isStreaming ? showStream : showOutputs };
}

// It begins with what has been typed into the fields, if there are any.
export function jsonForm(ports, isStreaming, fields) {
  const samples = (ports.length ? ports : [{ name: "x", datatype: "INVALID" }]).map(sampleOf);
  const lines = (typedInto(fields) ?? samples).map((input) => ` ${asJson(withListedData(input))}`);
  const area = html("textarea", { rows: 7, spellcheck: "false", "data-key": "request" }, `{"inputs": [\n${lines.join(",\n")}\n]}`);
  function request(target) {
    const body = parseTyped(area.value, "the request");
    if (!Array.isArray(body?.inputs) || !body.inputs.every((input) => input?.constructor === Object && !input.files)) {
      throw new Error('The request has to be an object with a list of "inputs", each with a name, a datatype, a shape and data.');
    }
    const sent = inference(target, body, isStreaming);
    return { ...sent, curl: () => curlWithJson(sent.path, body), python: () => sdkProgram(target, body, { isStreaming, namesTypes: true }) };
  }
  return { element: field("Request", "in KServe's JSON", area), request, show: isStreaming ? showStream : showOutputs };
}

function typedInto(fields) {
  try {
    const inputs = fields?.read({ isSample: false });
    return inputs?.some(({ files }) => files) ? null : inputs;
  } catch {
    // The fields are not filled in yet.
    return null;
  }
}

function inference(target, body, isStreaming) {
  const parameters = isStreaming ? body.parameters : { ...body.parameters, binary_data_output: true, [CLASS_NAMES]: true };
  const path = `${modelPath(target)}/${isStreaming ? "infer_stream" : "infer"}`;
  return { path, isStreaming, options: () => encodeRequest({ ...body, parameters }) };
}

async function showOutputs(response, answer, outcome) {
  const { version, parameters, outputs } = await decodeResponse(response);
  // The labels come with the answer, so they are those of the version that gave it.
  const labels = new Map(Object.entries(JSON.parse(parameters[CLASS_NAMES] ?? "{}")));
  outcome.version = version;
  answer.append(...outputs.map((output) => drawOutput(output, labels.get(output.name))));
}
