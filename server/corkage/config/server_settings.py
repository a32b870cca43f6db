"""The settings of the whole server. Each is a flag, with its docstring as its help."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, FilePath, model_validator

from corkage.config.fields import Integer, Number, Section

Port = Annotated[Integer, Field(ge=0, le=65535)]
Addresses = Annotated[tuple[str, ...], BeforeValidator(lambda text: [part.strip() for part in text.split(",")])]
LogLevel = Annotated[Literal["TRACE", "DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(str.upper)]


class ServerSettings(Section):
    port: Port = 0
    """The gRPC port. With neither port given: 9000."""
    rest_port: Port = 0
    """The REST port. With neither port given: 8000."""
    grpc_bind_address: Addresses = ("0.0.0.0",)
    """Addresses or host names for gRPC, separated by commas. Default: 0.0.0.0."""
    rest_bind_address: Addresses = ("0.0.0.0",)
    """Addresses or host names for REST, separated by commas. Default: 0.0.0.0."""

    max_request_bytes: Integer = Field(default=2**30, ge=1, lt=2**31)
    """The cap on a request after decompression, and on what it decodes into. Default: 1 GiB."""
    max_json_bytes: Integer = Field(default=2**27, ge=1)
    """The cap on the JSON part of a request. Default: 128 MiB."""

    config_path: Path | None = None
    """A config.json that lists the models."""
    model_repository_path: str | None = None
    """A folder of models. Alone, it serves them all."""
    file_system_poll_wait_seconds: Number = Field(default=1, ge=0, le=10**9)
    """How often to look for changes to the config and the models; 0 for never. Default: 1."""
    allow_model_control: bool = False
    """Let clients load and unload the models that the config or the repository names."""

    cache_dir: Path | None = None
    """Where to keep compiled and downloaded models. Default: /opt/cache if it exists."""
    cpu_extension: FilePath | None = None
    """A library of custom OpenVINO operations."""

    log_level: LogLevel = "INFO"
    """TRACE, DEBUG, INFO, WARNING or ERROR. Default: INFO."""
    log_path: Path | None = None
    """A file that gets the log too."""

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, given: dict[str, object]) -> dict[str, object]:
        defaults: dict[str, object] = {}
        if "port" not in given and "rest_port" not in given:
            defaults |= {"port": 9000, "rest_port": 8000}
        if Path("/opt/cache").is_dir():
            defaults["cache_dir"] = "/opt/cache"
        return defaults | given

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        if self.port == self.rest_port:
            raise ValueError("--port and --rest_port must differ, and at least one must be above 0")
        return self
