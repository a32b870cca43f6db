"""Which files make a generative model, as optimum-cli exports it or as a GGUF file."""

import re
from collections.abc import Collection

from corkage.engines.files import VISION_MODEL, is_gguf
from corkage.errors import LoadError
from corkage.formats.format import Fingerprints, Place, TaskSource, VersionFiles
from corkage.storage.interface import Folder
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


def generative_fingerprints(place: Place) -> Fingerprints:
    """For a folder of one model, the further files that it needs if it generates."""
    files = place.folder.files()
    generates = GENERATION_CONFIG in files or "openvino_detokenizer.xml" in files or VOICES in place.folder.folders()
    return export_fingerprints(place) if generates else {}


def export_fingerprints(place: Place) -> Fingerprints:
    found = place.fingerprints(filter(_OWN_FILE.fullmatch, place.folder.files())) | tool_template_fingerprint(place)
    for name in place.folder.folders():
        if (is_whole := name in _OWN_FOLDERS) or _DIFFUSION_PARTS.fullmatch(name):
            part = place.child(name)
            found |= part.fingerprints(file for file in part.folder.files() if is_whole or _OWN_FILE.fullmatch(file))
    return found


def tool_template_fingerprint(place: Place) -> Fingerprints:
    below, name = TOOL_TEMPLATE.split("/")
    return place.child(below).fingerprints([name]) if below in place.folder.folders() else {}


def gguf_parts(names: Collection[str], any_part: str) -> list[str]:
    return sorted(name for name in names if _GGUF_PART.sub("", name) == _GGUF_PART.sub("", any_part))


def gguf_files(place: Place, name: str | None = None) -> VersionFiles | None:
    """Without a name, it is the folder's only GGUF model. Raises LoadError if there are several."""
    offered = sorted(filter(is_gguf, place.folder.files()))
    if not (parts := offered and gguf_parts(offered, name or offered[0])):
        return None
    if not name and parts != offered:
        raise LoadError(f"found several models ({', '.join(offered)}); keep one, or point base_path at the file")
    return place.version(*parts)._replace(task=TaskSource())
