"""`corkage infer` with a table or a folder."""

import csv
import sys
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from corkage.errors import CorkageError, printable
from corkage.tools.scoring.blocks import Source
from corkage.tools.scoring.csv_layout import SAVE_AS_UTF8
from corkage.tools.scoring.csv_source import CsvSource
from corkage.tools.scoring.image_source import ImageSource
from corkage.tools.scoring.parquet_source import ParquetSource
from corkage.tools.scoring.scorer import Scorer
from corkage.tools.scoring.writers import writing
from corkage.tools.wording import one_line
from corkage_client import Client, InvalidRequest
from corkage_client.tables.batches import TableQuestion
from corkage_client.tables.classes import ranking_of
from corkage_client.tables.matching import Ports


class _WithoutPandas:
    """Hides pandas. pyarrow would import it wherever it is installed, which takes a quarter of a second for nothing."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def score(client: Client, path: Path, given: dict[str, Any]) -> None:
    sys.meta_path.insert(0, _WithoutPandas())
    ports = client.model_metadata(given["model"], version=given["model_version"]).inputs
    ranking = ranking_of(given["top"], given["softmax"], None)
    question = TableQuestion(given["model"], given["model_version"], ports, given["outputs"] or (), ranking)
    try:
        source = _source(path, ports, given)
        _tell_notes(path, source)
        _write_scores(source, Scorer(client, question, given["batch_size"]), given)
        _tell_notes(path, source)
    except UnicodeDecodeError:
        raise CorkageError(f"{path}: {SAVE_AS_UTF8}") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CorkageError(f"{error.filename or path}: {error.strerror or error}") from None
    except (CorkageError, InvalidRequest, pa.ArrowException, csv.Error) as error:
        raise CorkageError(f"{path}: {one_line(error)}") from None


def _source(path: Path, ports: Ports, given: dict[str, Any]) -> Source:
    if path.is_dir():
        if path.suffix.lower() == ".parquet":
            raise CorkageError("it is a folder of Parquet files; score each of them")
        return ImageSource(path, ports)
    if path.suffix.lower() == ".parquet":
        return ParquetSource(path, ports, given["columns"])
    return CsvSource(path, ports, given["columns"], given["decimal"], given["header"], given["quotes"])


def _write_scores(source: Source, scorer: Scorer, given: dict[str, Any]) -> None:
    started, rows = time.monotonic(), 0
    output = Path(given["output"]) if given["output"] else None
    # The bar shows only on a terminal, and there only if the rows themselves go elsewhere.
    hidden = None if output or not sys.stdout.isatty() else True
    bar = tqdm(total=source.rows, unit=" rows", unit_scale=True, leave=False, disable=hidden)
    with bar, writing(output, as_json=given["json"]) as writer:
        for kept, answer in scorer.scored(source.blocks()):
            writer.add(kept, answer)
            rows += len(kept.table)
            bar.total = max(source.rows, rows)
            bar.update(len(kept.table))
    if writer.marked_cells:
        _tell(
            f"cells that a spreadsheet would run as formulas got an apostrophe in front: {writer.marked_cells:,}; "
            "Parquet and --json hold them as they are"
        )
    if empty_cells := scorer.empty_cells:
        _tell(f"{empty_cells:,} empty cell{'s were' if empty_cells > 1 else ' was'} sent as NaN")
    if output:
        version = f" with version {scorer.question.version}" if scorer.question.version else ""
        _tell(f"scored {rows:,} row{'s' * (rows > 1)}{version} into {output}, in {time.monotonic() - started:.1f} s")


def _tell_notes(path: Path, source: Source) -> None:
    while source.notes:
        _tell(f"{path}: {source.notes.pop(0)}")


def _tell(note: str) -> None:
    print(f"corkage: {printable(note)}", file=sys.stderr)
