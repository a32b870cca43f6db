"""The table of formats. Where several could serve a folder, the first does."""

from corkage.formats.code_files import GRAPH, HANDLER
from corkage.formats.generative_files import main_generative_file
from corkage.formats.network_files import NETWORK
from corkage.formats.task_files import TASK, TASK_GRAPH, is_text_model
from corkage.storage.interface import Folder

# A graph also wins over the numbered versions beside it.
GRAPHS = (TASK_GRAPH, GRAPH)
FORMATS = [*GRAPHS, TASK, NETWORK, HANDLER]


def names_a_file(name: str) -> bool:
    """Remote storage has only paths, so a file is told from a folder by how its name ends."""
    return any(name.lower().endswith(each.suffixes) for each in FORMATS)


def has_servable_file(folder: Folder) -> bool:
    return any(each.marks_folder(name) for name in folder.files() for each in FORMATS)


def holds_model(folder: Folder) -> bool:
    """A task's model may lie in folders below its own."""
    return has_servable_file(folder) or is_text_model(folder) or bool(main_generative_file(folder))


def expected_files() -> str:
    *others, last = (each.described_as for each in (*FORMATS[len(GRAPHS) :], *GRAPHS) if each.described_as)
    return f"{', '.join(others)} or {last}"
