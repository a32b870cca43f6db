"""The table of formats. Where several could serve a folder, the first does."""

from corkage.formats.code_files import GRAPH, HANDLER
from corkage.formats.generative_files import main_generative_file
from corkage.formats.library_files import LIGHTGBM, MLFLOW, PICKLE, PYTORCH, SKOPS, XGBOOST
from corkage.formats.network_files import NETWORK
from corkage.formats.task_files import TASK, TASK_GRAPH, is_task_model
from corkage.storage.interface import Folder

# A graph also wins over the numbered versions beside it.
GRAPHS = (TASK_GRAPH, GRAPH)
# These files often lie beside a model or above others, and so say nothing about the rest of their folder.
LOOSE_FILES = (XGBOOST, LIGHTGBM, PICKLE, SKOPS, PYTORCH)
FORMATS = [*GRAPHS, TASK, NETWORK, MLFLOW, HANDLER, *LOOSE_FILES]


def names_a_file(name: str) -> bool:
    """Remote storage has only paths, so a file is told from a folder by how its name ends."""
    return any(name.lower().endswith(each.suffixes) for each in FORMATS)


def has_servable_file(folder: Folder) -> bool:
    return any(each.marks_folder(name) for name in folder.files() for each in FORMATS if each not in LOOSE_FILES)


def has_loose_model(folder: Folder) -> bool:
    return any(each.marks_folder(name) for name in folder.files() for each in LOOSE_FILES)


def holds_model(folder: Folder) -> bool:
    """A task's model may lie in folders below its own."""
    has_file = has_servable_file(folder) or has_loose_model(folder)
    return has_file or is_task_model(folder) or bool(main_generative_file(folder))


def expected_files() -> str:
    *others, last = (each.described_as for each in (*FORMATS[len(GRAPHS) :], *GRAPHS) if each.described_as)
    return f"{', '.join(others)} or {last}"
