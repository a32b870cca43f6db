from corkage.lifecycle.pulling.source_files import source_files
from corkage.storage.interface import ListedFolder


def test_a_diffusion_model_is_converted_from_one_copy_of_each_part():
    needed = [
        *("scheduler/scheduler_config.json", "tokenizer/merges.txt", "tokenizer/tokenizer_config.json"),
        *("text_encoder/config.json", "text_encoder/model.safetensors"),
        *("vae/config.json", "vae/diffusion_pytorch_model.safetensors"),
    ]
    others = [
        *("model_index.json", "all-in-one.safetensors", "samples/cat.png"),
        *("vae/diffusion_pytorch_model.bin", "vae/diffusion_pytorch_model.fp16.safetensors"),
    ]
    root = ListedFolder(dict.fromkeys(needed + others, "commit"))
    assert sorted(source_files(root, with_code=False)) == sorted(needed)
