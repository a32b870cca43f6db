"""What `--quantize` needs, which samples it learns from, and where its copy goes."""

import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from corkage.engines.files import LABELS_FILE, MAPPING_FILE
from corkage.engines.openvino.quantization import write_quantized
from corkage.errors import CorkageError, UsageError
from corkage.servables.loading import ModelLoadSpec
from corkage.tools.tuning.samples import KnownAnswer, reference_of
from corkage.tools.tuning.subject import TunedModel

_FEWEST_SAMPLES = 4


def require_quantizable(subject: TunedModel, *, has_samples: bool) -> None:
    if not has_samples:
        raise UsageError("--quantize needs files of real requests, since made-up inputs would give it the wrong ranges")
    if subject.settings.backend == "onnxruntime":
        raise UsageError("--quantize writes a model for OpenVINO, so it cannot keep --backend onnxruntime")
    if not find_spec("nncf"):
        raise UsageError('--quantize needs the extra of that name: pip install ".[quantize]"')


def new_folder(subject: TunedModel, folder: Path) -> None:
    """Makes the folder for the copy, which therefore replaces nothing."""
    if folder.resolve().is_relative_to(Path(subject.settings.base_path).resolve()):
        raise CorkageError(f"{folder} would lie within the model's own folder; --write a config elsewhere")
    try:
        folder.mkdir()
    except FileExistsError:
        raise CorkageError(f"{folder} exists already; move it, or give another --model_name") from None
    except OSError as error:
        raise CorkageError(f"cannot make {folder}: {error.strerror}") from None


def halves(samples: Sequence[KnownAnswer]) -> tuple[list[KnownAnswer], list[KnownAnswer]]:
    """Every other sample to calibrate on, and the rest to judge on. Repeats are dropped, so that none is in both."""
    by_content = {tuple((t.shape, bytes(t.row_major_bytes())) for t in each.decoded): each for each in samples}
    distinct = list(by_content.values())
    if len(distinct) < _FEWEST_SAMPLES:
        raise UsageError(
            f"--quantize needs at least {_FEWEST_SAMPLES} different requests, half to calibrate on and half to judge "
            f"on, and has {len(distinct)}; a few hundred are better"
        )
    return distinct[::2], distinct[1::2]


def quantize(
    subject: TunedModel, file: ModelLoadSpec, samples: Sequence[KnownAnswer], labels: Sequence[str], folder: Path
) -> None:
    """The copy has no layouts or preprocessing folded in, so it takes the same settings as the original."""
    path, reference = file.path, reference_of(subject, file)
    if not reference:
        raise CorkageError("it cannot be quantised, since there is no reference to judge the copy by")
    feeds = [[tensor.array for tensor in reference.model_inputs(sample.decoded)] for sample in samples]
    write_quantized(path, file.external_files, feeds, folder / "model.xml")
    if labels:
        (folder / LABELS_FILE).write_text("".join(f"{label}\n" for label in labels), "utf-8")
    if path.with_name(MAPPING_FILE).exists():
        shutil.copyfile(path.with_name(MAPPING_FILE), folder / MAPPING_FILE)
