"""The settings that say which version answers a request, and when a model is in memory. None of them reloads it."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from corkage.config.fields import Integer, Number, Section, decoded
from corkage.errors import short_repr


def _label(label: str) -> str:
    if label.isdigit() or not re.fullmatch(r"\w[\w.-]{0,62}", label):
        raise ValueError(
            f"{short_repr(label)} cannot be a label: expected up to 63 letters, digits, '_', '-' and '.', "
            "and not a number"
        )
    return label


def _plain_number(key: object) -> object:
    """Keys such as "1" and "01" would otherwise become one version, and one of their weights would be lost."""
    if isinstance(key, str) and not re.fullmatch(r"[1-9][0-9]*", key):
        raise ValueError(f'expected a version\'s number, such as "2", not {short_repr(key)}')
    return key


Label = Annotated[str, AfterValidator(_label)]
Version = Annotated[Integer, Field(ge=1, lt=10**18)]
VersionLabels = Annotated[dict[Label, Version], BeforeValidator(decoded)]
VersionOrLabel = Annotated[Version | Label, Field(union_mode="left_to_right")]
_Weight = Annotated[Number, Field(ge=0, le=10**9)]


class Routing(Section):
    weights: Annotated[dict[Annotated[Version, BeforeValidator(_plain_number)], _Weight], BeforeValidator(decoded)] = (
        Field(default_factory=dict)
    )
    """Each version's share of the requests that name no version."""
    shadow: Version | None = None
    """The version that gets a copy of each request, and whose answers are only compared."""

    @model_validator(mode="after")
    def _someone_answers(self) -> Self:
        if self.weights and not any(self.weights.values()):
            raise ValueError("at least one of the weights has to be above 0")
        return self


class LoadingSettings(Section):
    """A model has these, and the server has them for every model that does not set its own."""

    load: Annotated[Literal["at_start", "on_demand"], BeforeValidator(lambda x: str(x).lower().replace("-", "_"))] = (
        "at_start"
    )
    """at_start, or on_demand to load a model when it is first called. Default: at_start."""
    idle_unload_seconds: Number | None = Field(default=None, gt=0, le=10**9)
    """Free a model that nobody has called for this long. Its next call loads it again. Default: never."""

    @property
    def may_sleep(self) -> bool:
        return self.load == "on_demand" or self.idle_unload_seconds is not None


LOADING_SETTINGS = tuple(LoadingSettings.model_fields)
ROUTING_SETTINGS = ("model_version_policy", "version_labels", "routing")
