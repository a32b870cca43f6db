// Asks a server for the species of two irises over gRPC, with the retry policy that the manual recommends.
//
// Usage: npm ci && node iris.js [ADDRESS [MODEL]]. The API key, if the server needs one, is read from CORKAGE_API_KEY.
const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const protoLoader = require("@grpc/proto-loader");
const retryPolicy = require("../retry_policy.json");

const PROTO = path.join(__dirname, "../../../proto/inference.proto");

function connect(address) {
  const { inference } = grpc.loadPackageDefinition(protoLoader.loadSync(PROTO, { keepCase: true, longs: Number }));
  return new inference.GRPCInferenceService(address, grpc.credentials.createInsecure(), {
    "grpc.service_config": JSON.stringify(retryPolicy),
    // The defaults are too little for many tensors. A request that does not fit its buffer is not retried.
    "grpc.per_rpc_retry_buffer_size": 2 ** 24,
    "grpc.max_receive_message_length": -1,
  });
}

// The bytes are copied, since a typed array needs them aligned.
function floats(raw) {
  return new Float32Array(Uint8Array.from(raw).buffer);
}

// Each element of a BYTES tensor follows its length, which takes four bytes.
function* strings(raw) {
  for (let start = 4, end; start <= raw.length; start = end + 4) {
    end = start + raw.readUInt32LE(start - 4);
    yield raw.toString("utf8", start, end);
  }
}

async function main(address = "localhost:9000", model = "iris") {
  const client = connect(address);
  const metadata = new grpc.Metadata();
  if (process.env.CORKAGE_API_KEY) metadata.set("authorization", `Bearer ${process.env.CORKAGE_API_KEY}`);

  const flowers = Float32Array.of(5.1, 3.5, 1.4, 0.2, 6.9, 3.1, 5.8, 2.3);
  const request = {
    model_name: model,
    inputs: [{ name: "measurements", datatype: "FP32", shape: [2, 4] }],
    outputs: [{ name: "species" }, { name: "probabilities" }],
    raw_input_contents: [Buffer.from(flowers.buffer)],
  };
  try {
    const reply = await promisify(client.ModelInfer).call(client, request, metadata, { deadline: Date.now() + 60_000 });
    const [species, probabilities] = reply.raw_output_contents;
    const classes = reply.outputs[1].shape[1];
    [...strings(species)].forEach((name, row) => {
      const own = floats(probabilities).subarray(row * classes, (row + 1) * classes);
      console.log(`${name} [${Array.from(own, (value) => value.toFixed(4)).join(" ")}]`);
    });
  } finally {
    client.close();
  }
}

main(...process.argv.slice(2)).catch((error) => {
  // A program tells errors apart by this trailer, since their wording may change.
  console.error(`${error.message} (${error.metadata?.get("corkage-error-code")})`);
  process.exitCode = 1;
});
