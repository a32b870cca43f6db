// A request as the body that is sent, and as the same call from a shell and from Python.

import { storedKey } from "./key_form.js";

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const base = () => new URL(".", location.href).href.replace(/\/$/, "");
const framedSize = (tensor) => tensor.files.reduce((sum, file) => sum + 4 + file.size, 0);
const lengthBytes = (file) => Uint8Array.from([0, 8, 16, 24], (shift) => file.size >>> shift);
const NUMPY_TYPES = { BOOL: "bool", BYTES: "object", FP16: "float16", FP32: "float32", FP64: "float64", BF16: "bfloat16" };

function json(tensors) {
  const entries = tensors.map((tensor) => {
    const head = JSON.stringify({ name: tensor.name, datatype: tensor.datatype, shape: tensor.shape }).slice(0, -1);
    return tensor.files ? `${head},"parameters":{"binary_data_size":${framedSize(tensor)}}}` : `${head},"data":${tensor.data}}`;
  });
  return `{"inputs":[${entries.join(",")}]}`;
}

export function requestOptions(tensors) {
  const files = tensors.flatMap((tensor) => tensor.files ?? []);
  const text = new Blob([json(tensors)]);
  const headers = files.length ? { "Inference-Header-Content-Length": text.size } : {};
  return { method: "POST", headers, body: new Blob([text, ...files.flatMap((file) => [lengthBytes(file), file])]) };
}

export function asCurl(path, tensors) {
  const files = tensors.flatMap((tensor) => tensor.files ?? []);
  // The key itself is never shown.
  const key = storedKey() ? ' -H "Authorization: Bearer $CORKAGE_API_KEY"' : "";
  const [url, text] = [shell(`${base()}/${path}`) + key, json(tensors)];
  if (!files.length) return `curl ${url} -d ${shell(text)}`;
  const octal = (file) => [...lengthBytes(file)].map((byte) => `\\${byte.toString(8).padStart(3, "0")}`).join("");
  const pieces = [`printf %s ${shell(text)}`, ...files.map((file) => `printf '${octal(file)}'; cat ${shell(`./${file.name}`)}`)];
  return `(${pieces.join(";\n ")}) |\ncurl ${url} -H 'Inference-Header-Content-Length: ${new Blob([text]).size}' --data-binary @-`;
}

export function asPython(model, tensors, streams) {
  const WORDS = { true: "True", false: "False", null: "None", NaN: "np.nan", Infinity: "np.inf" };
  const values = tensors.map((tensor) => {
    const literal = tensor.data?.replace(/"(?:[^"\\]|\\.)*"|true|false|null|NaN|Infinity/g, (word) => WORDS[word] ?? word);
    const dtype = JSON.stringify(NUMPY_TYPES[tensor.datatype] ?? String(tensor.datatype).toLowerCase());
    const value = tensor.files
      ? `[${tensor.files.map((file) => `Path(${JSON.stringify(file.name)})`).join(", ")}]`
      : `np.array(${literal}, ${dtype}).reshape(${JSON.stringify(tensor.shape)})`;
    return `    ${JSON.stringify(tensor.name)}: ${value},\n`;
  });
  const imports = [storedKey() && "import os", tensors.some((each) => each.files) && "from pathlib import Path", tensors.some((each) => each.data) && "import numpy as np"];
  const call = `(${JSON.stringify(model)}, inputs)`;
  return [
    ...imports.filter(Boolean),
    "from corkage_client import Client\n",
    `inputs = {\n${values.join("")}}`,
    `with Client(${JSON.stringify(base())}${storedKey() ? ', api_key=os.environ["CORKAGE_API_KEY"]' : ""}) as client:`,
    streams ? `    for outputs in client.stream${call}:\n        print(outputs)` : `    print(client.infer${call})`,
  ].join("\n");
}
