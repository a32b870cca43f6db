"""The settings of one model as users write them, which is flat, whatever its kind turns out to be."""

from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar, cast

from corkage.config import task_settings as of_tasks
from corkage.config.fields import grammar
from corkage.config.kind_settings import CommonSettings, HandlerSettings, TensorSettings, split_named_file
from corkage.config.routing_settings import LOADING_SETTINGS, LoadingSettings
from corkage.config.tasks import Task, parse_task
from corkage.config.unsupported import UNSUPPORTED_KEYS
from corkage.errors import LoadError

Kind = TypeVar("Kind", bound=CommonSettings)


class ModelSettings(
    of_tasks.ImageSettings,
    of_tasks.SpeechSettings,
    of_tasks.TranscriptionSettings,
    of_tasks.LanguageSettings,
    of_tasks.RerankSettings,
    of_tasks.EmbeddingSettings,
    HandlerSettings,
    TensorSettings,
):
    unsupported_keys = UNSUPPORTED_KEYS

    task: Annotated[Task | None, grammar(parse_task, "string")] = None
    """Such as embeddings, rerank, text_generation or token_classification. Default: as the model's files say."""

    @classmethod
    def refusal(cls, key: str) -> str:
        flag_names = {"model_name": "name", "model_path": "base_path"}
        if key in flag_names:
            return f"unknown key (did you mean {flag_names[key]!r}?)"
        return super().refusal(key)

    def as_kind(self, kind: type[Kind]) -> Kind:
        """The settings as that kind's class. Raises LoadError if one that it lacks is not at its default."""
        task = next((each for each in Task if each.kind.settings is kind), None)
        for key, field in type(self).model_fields.items():
            if key in kind.model_fields or (task and key == "task"):
                continue
            if getattr(self, key) == field.get_default(call_default_factory=True):
                continue
            if key not in TASK_SETTINGS:
                raise LoadError(f"{key} does not apply to {kind.applies_to.format(task=task)}")
            if not task:
                what = kind.applies_to.partition(";")[0]
                raise LoadError(f"{key} does not apply to {what}, but to the folder of a model and its tokenizer")
            owners = [each for each in Task if key in each.kind.settings.model_fields]
            raise LoadError(f"{key} applies to the task {' or '.join(owners)}, and this model's is {task}")
        return cast(Kind, self)

    @property
    def asks_for_task(self) -> bool:
        return any(getattr(self, key) is not None for key in TASK_SETTINGS)

    def with_verify_inputs_from(self, folder: Path) -> Self:
        if not self.verify_inputs:
            return self
        files = [split_named_file(each, folder.absolute()) for each in self.verify_inputs]
        return self.model_copy(update={"verify_inputs": tuple(f"{n}={path}" if n else str(path) for n, path in files)})

    def with_loading_of(self, outer: LoadingSettings) -> Self:
        """Takes over what the server or a graph says of when to load, unless the model says so itself."""
        keys = outer.model_fields_set.intersection(LOADING_SETTINGS) - self.model_fields_set
        return self.model_copy(update={key: getattr(outer, key) for key in keys}) if keys else self

    def without(self, setting: Literal["dynamic_batching", "padding"]) -> Self:
        unpadded = {"padding": None, "max_batch_elements": None}
        kept = self.dynamic_batching if setting == "padding" else None
        return self.model_copy(update={"dynamic_batching": kept and kept.model_copy(update=unpadded)})


_OF_OTHER_KINDS = TensorSettings.model_fields | HandlerSettings.model_fields
TASK_SETTINGS = tuple(key for key in ModelSettings.model_fields if key not in _OF_OTHER_KINDS)
