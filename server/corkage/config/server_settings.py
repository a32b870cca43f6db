"""The settings of the whole server. Each is a flag, with its docstring as its help."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, DirectoryPath, Field, FilePath, model_validator

from corkage.config.fields import Integer, Number
from corkage.config.monitoring import MetricName, Monitoring
from corkage.config.routing_settings import LoadingSettings
from corkage.devices.cpu_budget import usable_cores
from corkage.errors import ConfigError, short_repr

# Some clients take `localhost` for the second address, and try no other.
LOOPBACK = ("127.0.0.1", "::1")
KEY_VARIABLE = "CORKAGE_API_KEY"


def _words(text: object) -> object:
    if not isinstance(text, str):
        return text
    return [part.strip() for part in text.split(",")] if text.strip() else []


Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Hosts = Annotated[Words, Field(min_length=1)]
Port = Annotated[Integer, Field(ge=0, le=65535)]
LogLevel = Annotated[Literal["TRACE", "DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(str.upper)]


def _host_name(name: str) -> str:
    if not re.fullmatch(r"\*|[\w.:\[\]-]+", name, re.ASCII):
        raise ValueError(f"expected a host's name, such as models.example.com, or *, not {short_repr(name)}")
    return name


def _is_open(api_key_file: object, tls_client_ca: object) -> bool:
    return not (api_key_file or KEY_VARIABLE in os.environ or tls_client_ca)


def _channel_arguments(text: object) -> object:
    if not isinstance(text, str):
        return text
    pairs = [[word.strip() for word in part.partition("=")] for part in text.split(",") if part.strip()]
    if not all(map(all, pairs)):
        raise ValueError("expected key=value, separated by commas")
    return {key: int(value) if re.fullmatch(r"-?[0-9]{1,10}", value) else value for key, _, value in pairs}


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "corkage")


class ServerSettings(LoadingSettings):
    """The flags that concern the whole server. A port of None is off."""

    port: Port | None = None
    """The gRPC port. 0 picks a free one, or beside a --rest_port above 0 means none. With neither given: 9000."""
    rest_port: Port | None = None
    """The REST port. 0 picks a free one, or beside a --port above 0 means none. With neither given: 8000."""
    probe_port: Port | None = None
    """A port that answers only liveness and readiness, with no TLS. Default: none."""
    grpc_bind_address: Hosts = LOOPBACK
    """Addresses or names for gRPC, with commas. Default: CORKAGE_BIND_ADDRESS, else loopback, or 0.0.0.0 with a key."""
    rest_bind_address: Hosts = LOOPBACK
    """Addresses or names for REST, with commas. Default: CORKAGE_BIND_ADDRESS, else loopback, or 0.0.0.0 with a key."""

    workers: Integer = Field(default=1, ge=1, le=256)
    """Serving processes behind the same ports. Default: 1."""
    grpc_channel_arguments: Annotated[dict[str, int | str], BeforeValidator(_channel_arguments)] = Field(
        default_factory=dict
    )
    """grpcio's own settings, as key=value separated by commas."""
    grpc_transport: Annotated[Literal["grpcio", "h2"], BeforeValidator(str.lower)] = (
        "h2" if find_spec("h2corn") else "grpcio"
    )
    """h2 or grpcio, which is slower. Default: h2, or grpcio with --grpc_channel_arguments or without h2corn."""
    strict_readiness: bool = False
    """Stay unready until every model of the first config has loaded."""
    drain_seconds: Number = Field(default=0, ge=0, le=3600)
    """After SIGTERM, keep serving this long with readiness failing. Default: 0."""

    api_key_file: FilePath | None = None
    """It holds the one key that clients must send. Default: CORKAGE_API_KEY, else none."""
    tls_cert: FilePath | None = None
    """The certificate chain for both protocols."""
    tls_key: FilePath | None = None
    """The private key of that certificate."""
    tls_client_ca: FilePath | None = None
    """Clients must show a certificate from this authority."""
    allowed_hosts: Annotated[tuple[Annotated[str, AfterValidator(_host_name)], ...], BeforeValidator(_words)] = ()
    """Further names that a keyless server on loopback answers to, separated by commas, or *. Default: none."""
    allowed_origins: Words = ()
    """Origins whose pages may call the server, separated by commas, or *. Default: none."""
    allowed_methods: Words = ("*",)
    """The methods that they may use. Default: *."""
    allowed_headers: Words = ("*",)
    """The headers that they may send. Default: *."""
    allow_credentials: bool = False
    """Let them send cookies and client certificates."""
    allowed_media_domains: Words = ()
    """Hosts that a chat's images may be fetched from, separated by commas, or all. Default: none."""
    allowed_local_media_path: DirectoryPath | None = None
    """A folder that a chat's images may be read from. Default: none."""

    max_request_bytes: Integer = Field(default=2**30, ge=1, lt=2**31)
    """The cap on a request after decompression, and on what it decodes into. Default: 1 GiB."""
    max_json_bytes: Integer = Field(default=2**27, ge=1)
    """The cap on the JSON part of a request. Default: 128 MiB."""
    max_bytes_in_flight: Integer = Field(default=2**31, ge=1)
    """The cap on all requests and their unsent replies together. Default: 2 GiB."""
    client_timeout_seconds: Number = Field(default=60, gt=0, le=10**7)
    """How long a client may stall while it sends a request or takes a reply. Default: 60."""

    config_path: Path | None = None
    """A config.json that lists the models."""
    model_repository_path: str | None = None
    """A folder of models. Alone, it serves them all."""
    file_system_poll_wait_seconds: Number = Field(default=1, ge=0, le=10**9)
    """How often to look for changes to the config and the models; 0 for never. Default: 1."""
    max_loaded_models: Integer | None = Field(default=None, ge=1)
    """On-demand models beyond this many push out the least recently used. Default: no limit."""
    allow_model_control: bool = False
    """Let clients load and unload the models that the config or the repository names."""
    allow_shared_memory: bool = False
    """Let clients on this machine pass tensors through /dev/shm."""

    cache_dir: Path | None = None
    """Where to keep compiled and downloaded models, and verdicts. Default: /opt/cache if it exists."""
    fast_precision: bool = False
    """Let every model take OpenVINO's default precision, such as BF16 on a CPU that has it, as in OVMS."""
    cpu_extension: FilePath | None = None
    """A library of custom OpenVINO operations."""

    log_level: LogLevel = "INFO"
    """TRACE, DEBUG, INFO, WARNING or ERROR. Default: INFO."""
    log_path: Path | None = None
    """A file that gets the log too."""
    log_format: Annotated[Literal["plain", "json"], BeforeValidator(str.lower)] = "plain"
    """plain, or json for an object on each line. Default: plain."""
    access_log: bool = False
    """Log a line for each call."""
    metrics_enable: bool = False
    """Serve Prometheus metrics at /metrics on the REST port."""
    metrics_list: Annotated[tuple[MetricName, ...], BeforeValidator(_words)] = ()
    """The metrics to serve in place of the default ones, separated by commas."""

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, given: dict[str, object]) -> dict[str, object]:
        is_open = _is_open(given.get("api_key_file"), given.get("tls_client_ca"))
        hosts = os.environ.get("CORKAGE_BIND_ADDRESS", "").strip() or (LOOPBACK if is_open else "0.0.0.0")
        cache = {"cache_dir": "/opt/cache"} if Path("/opt/cache").is_dir() else {}
        transport = {"grpc_transport": "grpcio"} if given.get("grpc_channel_arguments") else {}
        return {"grpc_bind_address": hosts, "rest_bind_address": hosts, **cache, **transport, **given}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError("TLS needs both --tls_cert and --tls_key")
        if self.port and self.port == self.rest_port:
            raise ValueError("--port and --rest_port must differ")
        if self.probe_port and self.probe_port in (self.port, self.rest_port):
            raise ValueError("--probe_port must differ from the other ports")
        if self.grpc_channel_arguments and self.grpc_transport != "grpcio":
            raise ValueError("--grpc_channel_arguments apply only to --grpc_transport grpcio")
        if self.metrics_enable and self.rest_port is None:
            raise ValueError("--metrics_enable needs --rest_port")
        if self.metrics_list and not self.metrics_enable:
            raise ValueError("--metrics_list needs --metrics_enable")
        return self

    @property
    def is_open(self) -> bool:
        """Whether anyone who reaches a port may call. OVMS's API_KEY leaves most routes open, and so does not count."""
        return _is_open(self.api_key_file, self.tls_client_ca)

    @property
    def cache_folder(self) -> Path:
        """The folder for downloads and verdicts, which are kept even without --cache_dir."""
        return self.cache_dir or user_cache_folder()

    @property
    def hub_folder(self) -> str:
        """Each `source_model` is fetched into a folder of its name below this one."""
        return self.model_repository_path or str(self.cache_folder / "models")

    @property
    def cores_per_worker(self) -> int:
        return max(1, usable_cores() // self.workers)

    def with_monitoring(self, monitoring: Monitoring | None) -> Self:
        """The settings with what config.json says of metrics."""
        if monitoring is None or monitoring.metrics is None:
            return self
        if self.metrics_enable:
            raise ConfigError(f"--metrics_enable cannot be combined with monitoring in {self.config_path}; keep one")
        if monitoring.metrics.enable and self.rest_port is None:
            raise ConfigError(f"the metrics in {self.config_path} need --rest_port")
        chosen = {"metrics_enable": monitoring.metrics.enable, "metrics_list": tuple(monitoring.metrics.metrics_list)}
        return self.model_copy(update=chosen)
