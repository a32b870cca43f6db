// KServe's REST bodies. Answers are asked for as binary data, since JSON cannot hold a picture's bytes.
//
// An output has its `name`, `datatype` and `shape`, its flat `values`, and `textOf`, which writes one value as JSON.

import { asJson, parseExactly } from "./exact_json.js";

const JSON_LENGTH = "Inference-Header-Content-Length";
const LENGTH_BYTES = 4;
const FLOAT32_DIGITS = 9;
const asArrayOf = (type) => (buffer) => new type(buffer);
const DECODERS = {
  BOOL: (buffer) => Array.from(new Uint8Array(buffer), Boolean),
  INT8: asArrayOf(Int8Array), INT16: asArrayOf(Int16Array), INT32: asArrayOf(Int32Array), INT64: asArrayOf(BigInt64Array),
  UINT8: asArrayOf(Uint8Array), UINT16: asArrayOf(Uint16Array), UINT32: asArrayOf(Uint32Array), UINT64: asArrayOf(BigUint64Array),
  FP16: (buffer) => Float32Array.from(new Uint16Array(buffer), fromHalf),
  BF16: (buffer) => new Float32Array(Uint32Array.from(new Uint16Array(buffer), (bits) => bits << 16).buffer),
  FP32: asArrayOf(Float32Array), FP64: asArrayOf(Float64Array),
};
const utf8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

export const countOf = (shape) => shape.reduce((count, size) => count * size, 1);

// An input has either `data`, or `files`, which follow the JSON with a length before each.
export function encodeRequest(request) {
  const framedSize = (files) => files.reduce((sum, file) => sum + LENGTH_BYTES + file.size, 0);
  const inputs = request.inputs.map(({ files, ...input }) => (files ? { ...input, parameters: { binary_data_size: framedSize(files) } } : input));
  const json = new Blob([asJson({ ...request, inputs })]);
  const files = request.inputs.flatMap((input) => input.files ?? []);
  const body = new Blob([json, ...files.flatMap((file) => [Uint32Array.of(file.size), file])]);
  return { headers: { [JSON_LENGTH]: json.size }, body };
}

export async function decodeResponse(response) {
  const body = await response.arrayBuffer();
  let offset = Number(response.headers.get(JSON_LENGTH) ?? body.byteLength);
  return decodeJson(utf8.decode(body.slice(0, offset)), (size) => body.slice(offset, (offset += size)));
}

export function decodeJson(text, takeBytes) {
  const reply = parseExactly(text);
  const outputs = reply.outputs.map(({ name, datatype, shape, data, parameters }) => {
    const head = { name, datatype, shape: shape.map(Number) };
    return data ? { ...head, values: data, textOf: asJson } : fromBytes(head, takeBytes(Number(parameters?.binary_data_size ?? 0)));
  });
  return { version: reply.model_version, parameters: reply.parameters ?? {}, outputs };
}

function fromBytes(head, buffer) {
  if (Object.hasOwn(DECODERS, head.datatype)) {
    const values = DECODERS[head.datatype](buffer);
    return { ...head, values, textOf: values instanceof Float32Array ? shortestFloat32 : writeNumber };
  }
  const elements = head.datatype === "BYTES" && splitElements(buffer, countOf(head.shape));
  // A packed or a custom datatype, or a handler's bytes without lengths, is shown as one piece.
  return { ...head, ...(!elements && { isOnePiece: true }), values: elements || [new Uint8Array(buffer)], textOf: writeBytes };
}

function splitElements(buffer, count) {
  const [view, elements] = [new DataView(buffer), []];
  let offset = 0;
  while (elements.length < count && offset + LENGTH_BYTES <= buffer.byteLength) {
    const start = offset + LENGTH_BYTES;
    offset = start + view.getUint32(offset, true);
    if (offset <= buffer.byteLength) elements.push(new Uint8Array(buffer, start, offset - start));
  }
  return elements.length === count && offset === buffer.byteLength && elements;
}

function fromHalf(bits) {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, (bits & 1023) / 1024];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}

const writeNumber = (value) => (Object.is(value, -0) ? "-0" : String(value));

// JavaScript's own digits are those of a double, which turn 0.1 into 0.10000000149011612.
function shortestFloat32(value) {
  for (let digits = 1; digits <= FLOAT32_DIGITS && value; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return String(short);
  }
  return writeNumber(value);
}

function writeBytes(bytes) {
  try {
    return JSON.stringify(utf8.decode(bytes));
  } catch {
    return asJson({ b64: btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")) });
  }
}

export function nestedJson({ shape, values, textOf, isOnePiece }) {
  function nest(axis, start) {
    if (isOnePiece || axis === shape.length) return textOf(values[start]);
    const stride = countOf(shape.slice(axis + 1));
    return `[${Array.from({ length: shape[axis] }, (_, index) => nest(axis + 1, start + index * stride)).join(", ")}]`;
  }
  return nest(0, 0);
}
