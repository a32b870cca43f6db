"""Writes variants of the tiny GGUF model, and computes with NumPy what they have to answer."""

import gguf
import numpy as np

from harness.generative import tiny

HEAD_SIZE = 16


def parts_of(path):
    """The keys and the tensors of a file, the latter as real numbers."""
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return keys, {each.name: gguf.dequantize(each.data, each.tensor_type).copy() for each in reader.tensors}


def write_variant(path, keys=(), tensors=(), *, architecture="llama", matrices="F16", tensors_a_part=0):
    """A key with the value None is left out. It gives the path, which a split model has only as its parts' stem."""
    own_keys, own_tensors = parts_of(tiny("language.gguf"))
    file = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_a_part)
    own_keys["general.file_type"] = int(gguf.LlamaFileType[f"MOSTLY_{matrices}"])
    for name, value in (own_keys | dict(keys)).items():
        if value is not None and name != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            file.add_key_value(name.replace("llama.", f"{architecture}."), value, kind)
    for name, values in (own_tensors | dict(tensors)).items():
        if values.dtype == np.uint8:
            file.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
            continue
        kind = gguf.GGMLQuantizationType[matrices if values.ndim > 1 else "F32"]
        file.add_tensor(name, gguf.quantize(values.astype("f4"), kind), raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def random_q4_k(random, rows):
    """Rows of 256 weights as bytes, since gguf cannot quantise to Q4_K. Some blocks have no scale, or a tiny one."""
    blocks = random.integers(0, 256, (rows, 144), np.uint8)
    blocks[:, :4] = (random.uniform(0, 4e-4, (rows, 1)) * [1, 7.5]).astype("<f2").view(np.uint8)
    blocks[0, :2] = np.array([3e-7], "<f2").view(np.uint8)
    blocks[::2, 4] = 0
    return blocks


def log_probabilities(path, ids, factors=1):
    """Those of the token after `ids`, by a model of one block. `factors` divide the frequencies of its positions."""
    keys, tensors = parts_of(path)
    architecture = keys["general.architecture"]

    def normed(x, name):
        spread = np.sqrt((x * x).mean(-1, keepdims=True) + keys[f"{architecture}.attention.layer_norm_rms_epsilon"])
        return x / spread * tensors[f"{name}.weight"] if f"{name}.weight" in tensors else x

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def turned(x):
        frequencies = keys[f"{architecture}.rope.freq_base"] ** -np.arange(0, 1, 2 / HEAD_SIZE) / factors
        # Llama's files pair neighbouring values, and Qwen's pair the two halves.
        real, imaginary = (x[..., ::2], x[..., 1::2]) if architecture == "llama" else np.split(x, 2, -1)
        return (real + 1j * imaginary) * np.exp(1j * np.arange(len(ids))[:, None, None] * frequencies)

    x = tensors["token_embd.weight"][ids].astype(float)
    heads = {name: linear(normed(x, "blk.0.attn_norm"), f"blk.0.attn_{name}") for name in "qkv"}
    q, k, v = (normed(each.reshape(len(ids), -1, HEAD_SIZE), f"blk.0.attn_{name}_norm") for name, each in heads.items())
    scores = (turned(q)[-1] * turned(k).conj()).real.sum(-1) / np.sqrt(HEAD_SIZE)
    shares = np.exp(scores - np.logaddexp.reduce(scores))
    x = x[-1] + linear((shares[..., None] * v).sum(0).ravel(), "blk.0.attn_output")
    gate, up = (linear(normed(x, "blk.0.ffn_norm"), f"blk.0.ffn_{name}") for name in ("gate", "up"))
    logits = linear(normed(x + linear(gate / (1 + np.exp(-gate)) * up, "blk.0.ffn_down"), "output_norm"), "output")
    return logits - np.logaddexp.reduce(logits)
