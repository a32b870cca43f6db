"""Writes generative.tar.xz: tiny models with random weights, in the layout that optimum-cli exports.

It needs optimum-intel, diffusers, gguf and sentencepiece, and no network. The tests need none of them. Every model has
one token for each byte, so a character outside ASCII is always split across tokens.
"""

import json
import string
import tarfile
import tempfile
from pathlib import Path

import diffusers
import gguf
import sentencepiece
import tokenizers
import torch
import transformers
from optimum.exporters.openvino import export_from_model
from optimum.exporters.openvino.convert import export_tokenizer

BYTES = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĠĠ"]
CONTEXT = 16384
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
HALVES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
ENCODER_AND_DECODER = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in HALVES.items()}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT_TOKENS = ("<|im_end|>", "<|im_start|>", "[TOOL_CALLS]", "<|channel|>", "<|message|>")
# transformers' own greedy answers to these are kept beside the language model.
QUESTIONS = ("Which wine is red?", "Ist der Keller geöffnet?", "1, 2, 3,  4")


def byte_tokenizer(*special, **options):
    """The special tokens follow the bytes and one merge. The first of them ends a text."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate(BYTES)}, [("Ġ", "Ġ")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(special))
    end = special[0]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, pad_token=end, **options)


def llama_config(tokenizer, context):
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    return transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=context, initializer_range=0.3, **ids, **SMALL
    )


def export(model, tokenizer, folder, task, **options):
    # The exporter looks for files beside the weights.
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        tokenizer.save_pretrained(source)
        export_from_model(type(model).from_pretrained(source), folder, task, **options)
    tokenizer.save_pretrained(folder)
    export_tokenizer(tokenizer, folder, task=task)


def language(folder):
    tokenizer = byte_tokenizer(*CHAT_TOKENS, chat_template=TEMPLATE)
    model = transformers.LlamaForCausalLM(llama_config(tokenizer, CONTEXT)).eval()
    export(model, tokenizer, folder, "text-generation-with-past")
    write_gguf(model, folder.with_suffix(".gguf"))
    answers = {question: greedy_answer(model, tokenizer, question) for question in QUESTIONS}
    folder.with_name("answers.json").write_text(json.dumps(answers))


def greedy_answer(model, tokenizer, question):
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    whole = model.generate(prompt, max_new_tokens=24, do_sample=False)[0]
    scores = model(whole[None]).logits[0, :-1].log_softmax(-1).gather(1, whole[1:, None])[:, 0].tolist()
    length = prompt.shape[1]
    text = tokenizer.decode(whole[length:], skip_special_tokens=True)
    return {
        "prompt": whole[:length].tolist(),
        "text": text,
        "of_prompt": scores[: length - 1],
        "of_answer": scores[length - 1 :],
    }


def write_gguf(model, path):
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(CONTEXT)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_attention_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(10000.0)
    file.add_rope_dimension_count(config.head_dim)
    file.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list([*BYTES, *CHAT_TOKENS])
    file.add_token_types([gguf.TokenType.NORMAL] * len(BYTES) + [gguf.TokenType.CONTROL] * len(CHAT_TOKENS))
    file.add_token_merges(["Ġ Ġ"])
    file.add_eos_token_id(len(BYTES))
    file.add_chat_template(TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        weights = tensor.numpy()
        if "q_proj" in name or "k_proj" in name:
            # GGUF rotates neighbouring values, where transformers rotates the two halves.
            weights = (
                weights.reshape(-1, 2, config.head_dim // 2, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
            )
        file.add_tensor(names.get_name(name, (".weight",)), weights.astype("f2" if weights.ndim > 1 else "f4"))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def vision(folder):
    """Each image becomes four tokens. As in most such models, both the template and the tokenizer open a text."""
    opening = {"bos_token": "<s>", "add_bos_token": True, "chat_template": "{{ bos_token }}" + TEMPLATE}
    tokenizer = byte_tokenizer("<|im_end|>", "<|im_start|>", "<s>", "<image>", **opening)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=28, patch_size=14, **SMALL),
        text_config=llama_config(tokenizer, 1024),
        vision_feature_layer=-1,
        image_token_index=len(tokenizer) - 1,
        image_seq_length=4,
    )
    export(transformers.LlavaForConditionalGeneration(config), tokenizer, folder, "image-text-to-text")
    sizes = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes | scaling))


def whisper(folder):
    names = ["endoftext", "startoftranscript", "en", "translate", "transcribe", "startofprev", "notimestamps"]
    times = [f"<|{index * 0.02:.2f}|>" for index in range(1501)]
    tokenizer = byte_tokenizer(*(f"<|{name}|>" for name in names), *times)
    end, first, english, translate, transcribe, previous, plain = range(len(BYTES), len(BYTES) + len(names))
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": first}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        max_target_positions=64,
        begin_suppress_tokens=None,
        **ENCODER_AND_DECODER,
        **ids,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    export(model, tokenizer, folder, "automatic-speech-recognition-with-past")
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    generation = {
        "max_length": 48,
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": english},
        "task_to_id": {"translate": translate, "transcribe": transcribe},
        "prev_sot_token_id": previous,
        "no_timestamps_token_id": plain,
    }
    (folder / "generation_config.json").write_text(json.dumps(ids | generation))


def speech(folder):
    tokenizer = byte_tokenizer("</s>")
    widths = {"speech_decoder_prenet_units": 16, "speech_decoder_postnet_units": 16, "speech_decoder_postnet_layers": 2}
    config = transformers.SpeechT5Config(
        vocab_size=len(tokenizer), hidden_size=16, max_speech_positions=400, **widths, **ENCODER_AND_DECODER
    )
    of_vocoder = transformers.SpeechT5HifiGanConfig(
        upsample_initial_channel=16, resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1]], initializer_range=0.2
    )
    with tempfile.TemporaryDirectory() as source:
        vocoder = transformers.SpeechT5HifiGan(of_vocoder)
        # Its usual random weights give only silence.
        for weights in vocoder.parameters():
            torch.nn.init.normal_(weights, std=0.2)
        torch.nn.init.constant_(vocoder.scale, 0.01)
        vocoder.save_pretrained(source)
        model = transformers.SpeechT5ForTextToSpeech(config)
        export(model, tokenizer, folder, "text-to-audio-with-past", model_kwargs={"vocoder": source})


def speech_letters(folder):
    """A tokenizer for the speech model that, like SpeechT5's own, has letters and no digits."""
    ids = {"bos_id": 0, "pad_id": 1, "eos_id": 2, "unk_id": 3}
    with tempfile.NamedTemporaryFile(buffering=0, suffix=".model") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([string.ascii_letters + " .,?!'-"]),
            model_writer=file,
            model_type="char",
            normalization_rule_name="identity",
            **ids,
        )
        export_tokenizer(transformers.SpeechT5Tokenizer(file.name), folder)


def diffusion(folder):
    tokenizer = byte_tokenizer("<|endoftext|>", model_max_length=77)
    blocks = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
    text = transformers.CLIPTextConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=len(BYTES), **SMALL)
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **blocks
        ),
        text_encoder=transformers.CLIPTextModel(text),
        unet=diffusers.UNet2DConditionModel(
            sample_size=16,
            cross_attention_dim=32,
            attention_head_dim=2,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            **blocks,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        tokenizer=tokenizer,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    export_from_model(pipeline, folder, "text-to-image")
    export_tokenizer(tokenizer, folder / "tokenizer")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for make in (language, vision, whisper, speech, speech_letters, diffusion):
            torch.manual_seed(0)
            make(Path(root, make.__name__))
        with tarfile.open(Path(__file__).with_name("generative.tar.xz"), "w:xz") as archive:
            for path in sorted(Path(root).iterdir()):
                archive.add(path, path.name)
