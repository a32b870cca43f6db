"""Which files make a generative model, as optimum-cli exports it or as a GGUF file."""

import re
from collections.abc import Collection, Hashable

from corkage.engines.files import VISION_MODEL, is_gguf
from corkage.errors import LoadError
from corkage.formats.format import TaskSource, VersionFiles
from corkage.storage.interface import Folder
from corkage.tasks.graph_file import TaskGraph
from corkage.tasks.language.recipe import TOOL_TEMPLATE
from corkage.tasks.model_folder import CONFIG, DECODER_MODEL, DIFFUSION_INDEX, GENERATION_CONFIG, VOICES

# A vision model and a speech model are each made of several. These are their main files, each with one more.
_MAIN_FILES = {VISION_MODEL: "openvino_text_embeddings_model.xml", DECODER_MODEL: "openvino_encoder_model.xml"}
_DIFFUSION_PARTS = re.compile(r"scheduler|unet|transformer|vae_(en|de)coder|(text_encoder|tokenizer)(_\d)?")
_OWN_FILE = re.compile(r"openvino_\w+\.(xml|bin)|(\w*config|tokenizer|special_tokens_map)\.json|chat_template\.\w+")
_OWN_FOLDERS = (VOICES, "data")
# A large GGUF model is split into files that differ only in this number.
_GGUF_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


def main_generative_file(folder: Folder) -> str | None:
    """None unless the folder holds an export of several models, which can only serve a generative task."""
    files = folder.files()
    if DIFFUSION_INDEX in files:
        denoisers = {"unet", "transformer"}.intersection(folder.folders())
        return (
            DIFFUSION_INDEX if any("openvino_model.xml" in folder.child(each).files() for each in denoisers) else None
        )
    if CONFIG not in files or "openvino_model.xml" in files:
        return None
    return next((main for main, other in _MAIN_FILES.items() if main in files and other in files), None)


def find_generative_files(folder: Folder, prefix: str, graph: TaskGraph | None = None) -> VersionFiles | None:
    if not (main := main_generative_file(folder)):
        return None
    files = {prefix + main: folder.fingerprint(main), **_own_fingerprints(folder, prefix)}
    return VersionFiles.of(prefix + main, files)._replace(task=TaskSource(graph=graph))


def generative_fingerprints(folder: Folder, prefix: str) -> dict[str, Hashable | None]:
    """For a folder of one model, the further files that it needs if it generates."""
    generates = GENERATION_CONFIG in folder.files() or VOICES in folder.folders()
    return _own_fingerprints(folder, prefix) if generates or "openvino_detokenizer.xml" in folder.files() else {}


def _own_fingerprints(folder: Folder, prefix: str) -> dict[str, Hashable | None]:
    found = {prefix + name: folder.fingerprint(name) for name in folder.files() if _OWN_FILE.fullmatch(name)}
    found |= tool_template_fingerprint(folder, prefix)
    for name in folder.folders():
        if (is_whole := name in _OWN_FOLDERS) or _DIFFUSION_PARTS.fullmatch(name):
            part = folder.child(name)
            files = (file for file in part.files() if is_whole or _OWN_FILE.fullmatch(file))
            found |= {f"{prefix}{name}/{file}": part.fingerprint(file) for file in files}
    return found


def tool_template_fingerprint(folder: Folder, prefix: str) -> dict[str, Hashable | None]:
    below, name = TOOL_TEMPLATE.split("/")
    return {prefix + TOOL_TEMPLATE: folder.child(below).fingerprint(name)} if below in folder.folders() else {}


def gguf_parts(names: Collection[str], any_part: str) -> list[str]:
    return sorted(name for name in names if _GGUF_PART.sub("", name) == _GGUF_PART.sub("", any_part))


def gguf_files(folder: Folder, prefix: str, name: str | None, graph: TaskGraph | None = None) -> VersionFiles | None:
    """Without a name, it is the folder's only GGUF model. Raises LoadError if there are several."""
    offered = sorted(filter(is_gguf, folder.files()))
    if not (parts := offered and gguf_parts(offered, name or offered[0])):
        return None
    if not name and parts != offered:
        raise LoadError(f"found several models ({', '.join(offered)}); keep one, or point base_path at the file")
    files = VersionFiles.of(prefix + parts[0], {prefix + part: folder.fingerprint(part) for part in parts})
    return files._replace(task=TaskSource(graph=graph))
