"""Writes a model for the other servers: for_peers.py REPOSITORY NAME.

A BERT model becomes NAME-onnx/ and NAME.gguf in FP32, and NAME-int8-onnx/ and NAME-int8.gguf in 8 bits.
A Llama model becomes NAME.gguf with 8-bit weights.
"""

import json
import shutil
import sys
from pathlib import Path

import gguf
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from onnxruntime.quantization import quantize_dynamic
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
LLAMA_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


class Logits(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(source, attn_implementation="eager")

    def forward(self, ids, mask, types):
        # transformers' own code for masks cannot be traced.
        bias = (1.0 - mask[:, None, None, :].float()) * -10000.0
        return self.model(input_ids=ids, attention_mask=bias, token_type_ids=types).logits


def write_onnx(source, folder, ranks):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    if not ranks:
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "model.onnx")
        return
    examples = tuple(torch.ones(2, 3, dtype=torch.int64) for _ in INPUTS)
    axes = {name: {0: "n", 1: "tokens"} for name in INPUTS} | {"logits": {0: "n"}}
    ports = {"input_names": INPUTS, "output_names": ["logits"], "dynamic_axes": axes}
    torch.onnx.export(Logits(source).eval(), examples, folder / "model.onnx", dynamo=False, opset_version=17, **ports)


def write_quantized_onnx(source, folder):
    """Infinity takes such a file where a repository has one. Those on the hub are made in this way."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.onnx"), dirs_exist_ok=True)
    quantize_dynamic(source / "model.onnx", folder / "model_quantized.onnx", per_channel=True, reduce_range=True)


def begin_gguf(source, path, architecture):
    config, tokenizer = (json.loads((source / f"{name}.json").read_text()) for name in ("config", "tokenizer"))
    out = gguf.GGUFWriter(path, architecture)
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    out.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    return out, config, tokenizer, tokens


def end_gguf(out):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def write_llama(source, path):
    out, config, tokenizer, tokens = begin_gguf(source, path, "llama")
    width, eight_bits = config["hidden_size"] // config["num_attention_heads"], gguf.GGMLQuantizationType.Q8_0
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(width)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(json.loads((source / "tokenizer_config.json").read_text())["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        value = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring values, where transformers rotates the two halves.
            value = value.reshape(-1, 2, width // 2, value.shape[1]).swapaxes(1, 2).reshape(value.shape)
        kind = eight_bits if value.ndim > 1 else gguf.GGMLQuantizationType.F32
        out.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(value, kind), raw_dtype=kind)
    end_gguf(out)


def write_bert(source, path, ranks, eight_bits=False):
    out, config, tokenizer, tokens = begin_gguf(source, path, "bert")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if eight_bits else gguf.LlamaFileType.ALL_F32)
    out.add_layer_norm_eps(config["layer_norm_eps"])
    out.add_causal_attention(False)
    out.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    add_word_pieces(out, tokenizer["model"]["vocab"], tokens)

    weights = {
        name.removeprefix("bert."): value.numpy() for name, value in load_file(source / "model.safetensors").items()
    }
    for part in ("weight", "bias") if ranks else ():
        out.add_tensor(f"cls.{part}", weights[f"pooler.dense.{part}"])
        out.add_tensor(f"cls.output.{part}", weights[f"classifier.{part}"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, value in weights.items():
        if not name.startswith(("pooler", "classifier", "embeddings.position_ids")):
            # These are the tensors that llama-quantize takes.
            is_narrow = eight_bits and value.ndim > 1 and "position" not in name and "token_type" not in name
            kind = gguf.GGMLQuantizationType.Q8_0 if is_narrow else gguf.GGMLQuantizationType.F32
            out.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(value, kind), raw_dtype=kind)
    end_gguf(out)


def add_word_pieces(out, ids, tokens):
    out.add_tokenizer_model("bert")
    out.add_token_type_count(2)
    # llama.cpp marks the start of a word where WordPiece marks its continuation.
    out.add_token_list([t if t[0] + t[-1] == "[]" else t[2:] if t[:2] == "##" else "▁" + t for t in tokens])
    out.add_bos_token_id(ids["[CLS]"])
    out.add_sep_token_id(ids["[SEP]"])
    out.add_unk_token_id(ids["[UNK]"])
    out.add_pad_token_id(ids["[PAD]"])


if __name__ == "__main__":
    repository, name = sys.argv[1:]
    if name.endswith("chat"):
        files = [hf_hub_download(repository, each) for each in LLAMA_FILES]
        write_llama(Path(files[0]).parent, f"{name}.gguf")
    else:
        downloaded = Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))
        write_onnx(downloaded, Path(f"{name}-onnx"), name.endswith("rerank"))
        write_quantized_onnx(Path(f"{name}-onnx"), Path(f"{name}-int8-onnx"))
        write_bert(downloaded, f"{name}-int8.gguf", name.endswith("rerank"), eight_bits=True)
        write_bert(downloaded, f"{name}.gguf", name.endswith("rerank"))
