"""The settings that name a model on the hub, and say how it is fetched."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import unquote

from pydantic import AfterValidator, BeforeValidator, model_validator

from corkage.config.fields import Section
from corkage.errors import short_repr

WeightFormat = Literal["fp32", "fp16", "int8", "int4", "mxfp4", "nf4", "cb4"]


def _hub_repository(name: str) -> str:
    """The name becomes a path below the model repository, so no part of it may be hidden or lead upwards."""
    if not re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII):
        raise ValueError(f"expected a model's name on the hub, such as org/repo, not {short_repr(name)}")
    return name


def _hub_revision(source: str) -> str:
    """A slash in the revision is written as %2F, as in an hf:// path, so that it makes no further folder."""
    name, at, revision = source.partition("@")
    if at and not re.fullmatch(r"\w[\w.+-]{0,95}(/\w[\w.+-]{0,95}){0,3}", unquote(revision), re.ASCII):
        raise ValueError(f"expected a branch, a tag or a commit after the @, not {short_repr(revision)}")
    return _hub_repository(name) + at + unquote(revision).replace("/", "%2F")


class HubSettings(Section):
    source_model: Annotated[str, AfterValidator(_hub_revision)] | None = None
    """org/repo[@revision] on the Hugging Face hub. It is fetched into --model_repository_path or the cache."""
    overwrite_models: bool = False
    """Fetch it again although its folder exists."""
    gguf_filename: str | None = None
    """The GGUF file to fetch from it, with its folder if it has one."""
    weight_format: Annotated[WeightFormat, BeforeValidator(lambda x: str(x).lower())] | None = None
    """What PyTorch weights become: fp32, fp16, int8, int4 and so on. Default: fp32 for encoders, else int8."""
    extra_quantization_params: str | None = None
    """More arguments for optimum-cli, such as "--sym --group-size 128"."""
    vocoder: Annotated[str, AfterValidator(_hub_repository)] | None = None
    """The vocoder on the hub that a SpeechT5 model is converted with. Default: microsoft/speecht5_hifigan."""

    @model_validator(mode="after")
    def _needs_a_source(self) -> Self:
        if not self.source_model and (given := [key for key in PULL_SETTINGS if getattr(self, key)]):
            raise ValueError(f"{given[0]} needs source_model")
        return self


PULL_SETTINGS = tuple(HubSettings.model_fields)
