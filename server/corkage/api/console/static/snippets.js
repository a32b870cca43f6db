// Writes a request as a curl command or as a Python program. The API key itself is never shown.

import { asJson, asPython } from "./exact_json.js";
import { apiKey } from "./server.js";

const NUMPY_TYPES = { BYTES: "object", FP16: "float16", FP32: "float32", FP64: "float64", BF16: "bfloat16" };
const KEY_IN_PYTHON = 'os.environ["CORKAGE_API_KEY"]';
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const serverUrl = () => new URL(".", location.href).href.replace(/\/$/, "");
const program = (...lines) => lines.filter(Boolean).join("\n");
const asPath = (file) => `Path(${asPython(file.name)})`;

function curl(path, options) {
  const key = apiKey.get() && '-H "Authorization: Bearer $CORKAGE_API_KEY"';
  return [`curl ${quoted(`${serverUrl()}/${path}`)}`, key, ...options].filter(Boolean).join(" \\\n  ");
}

export const curlWithJson = (path, body, savedAs) => curl(path, [`-d ${quoted(asJson(body))}`, savedAs && `-o ${savedAs}`]);

// In curl's own syntax a file's name has to be quoted, and `--form-string` keeps a text from being read as one.
export const curlWithForm = (path, namesAndValues) => curl(path, namesAndValues.map(([name, value]) =>
  (value instanceof File ? `-F ${quoted(`${name}=@"./${value.name.replace(/["\\]/g, "\\$&")}"`)}` : `--form-string ${quoted(`${name}=${value}`)}`)));

// Unless `namesTypes` is set, the SDK gives each list the datatype of its input.
export function sdkProgram({ name, version }, { inputs, parameters, outputs }, { isStreaming, namesTypes }) {
  if (outputs?.some((each) => each.parameters)) throw new Error("The Python client sends no parameters for a single output. Use curl for this request.");
  function value({ datatype, shape, data, files }) {
    if (files) return `[${files.map(asPath).join(", ")}]`;
    const type = NUMPY_TYPES[datatype] ?? String(datatype).toLowerCase();
    return namesTypes ? `np.array(${asPython(data)}, ${asPython(type)}).reshape(${asPython(shape)})` : asPython(data);
  }
  const call = `(${asPython(name)}, inputs${keywords({ version: version || undefined, parameters, outputs: outputs?.map((each) => each.name) }, ", ")})`;
  return program(
    apiKey.get() && "import os",
    inputs.some(({ files }) => files) && "from pathlib import Path",
    namesTypes && "import numpy as np",
    "from corkage_client import Client\n",
    "inputs = {", ...inputs.map((input) => `    ${asPython(input.name)}: ${value(input)},`), "}",
    `with Client(${asPython(serverUrl())}${apiKey.get() ? `, api_key=${KEY_IN_PYTHON}` : ""}) as client:`,
    isStreaming ? `    for outputs in client.stream${call}:\n        print(outputs)` : `    print(client.infer${call})`);
}

// `statement` is given the fields as Python's keyword arguments.
export function openAiProgram(fields, statement) {
  return program(
    apiKey.get() && "import os",
    Object.values(fields).some((value) => value instanceof File) && "from pathlib import Path",
    "from openai import OpenAI\n",
    `client = OpenAI(base_url=${asPython(`${serverUrl()}/v1`)}, api_key=${apiKey.get() ? KEY_IN_PYTHON : '"unused"'})`,
    statement(keywords(fields, "")));
}

export function hubProgram(path, call) {
  return program(
    apiKey.get() && "import os",
    "from huggingface_hub import InferenceClient\n",
    `client = InferenceClient(${asPython(`${serverUrl()}/${path}`)}, token=${apiKey.get() ? KEY_IN_PYTHON : '"unused"'})`,
    `print(client.${call})`);
}

function keywords(values, lead) {
  const given = Object.entries(values).filter(([, value]) => value !== undefined);
  return given.length ? lead + given.map(([key, value]) => `${key}=${value instanceof File ? asPath(value) : asPython(value)}`).join(", ") : "";
}
