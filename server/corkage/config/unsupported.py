"""OVMS's keys and flags that Corkage refuses, each with what to do instead."""

NO_SEQUENCES = "stateful sequences are not supported; pass the state as an input and an output of the model"
NO_CUSTOM_LOADERS = "custom loaders are not supported; put the model's files in a folder or a bucket"
_NO_DRAFTS = "speculative decoding is not supported; the model gives the same answers without it"
_NO_ADAPTERS = "LoRA adapters are not supported; merge them into the model before you export it"
_WHOLE_CACHE = "it is not supported, since every token attends to the whole cache"
# These are OVMS's flags and graph options for its generative tasks.
UNSUPPORTED_TASK_KEYS = {
    **dict.fromkeys(("draft_source_model", "draft_models_path", "draft_device"), _NO_DRAFTS),
    **dict.fromkeys(("source_loras", "lora_adapters", "composite_lora_adapters"), _NO_ADAPTERS),
    **dict.fromkeys(("cache_eviction_config", "sparse_attention_config"), _WHOLE_CACHE),
    "max_prompt_len": "language models do not run on an NPU; max_length limits the prompt and the answer together",
    "model_distribution_policy": "set MODEL_DISTRIBUTION_POLICY in plugin_config",
}
UNSUPPORTED_KEYS = {
    "stateful": NO_SEQUENCES,
    "idle_sequence_cleanup": NO_SEQUENCES,
    "low_latency_transformation": NO_SEQUENCES,
    "max_sequence_number": NO_SEQUENCES,
    "custom_loader_options": NO_CUSTOM_LOADERS,
    **UNSUPPORTED_TASK_KEYS,
}
