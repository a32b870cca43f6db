"""The `monitoring` key of config.json. It is read once, at start."""

from typing import Annotated

from pydantic import AfterValidator, Field

from corkage.config.fields import Section
from corkage.telemetry.metric_names import check_metric_name

MetricName = Annotated[str, AfterValidator(check_metric_name)]


class Metrics(Section):
    enable: bool
    """Serve Prometheus metrics at /metrics on the REST port."""
    metrics_list: list[MetricName] = Field(default_factory=list)
    """The metrics to serve in place of the default ones."""


class Monitoring(Section):
    metrics: Metrics | None = None
    """Takes the place of --metrics_enable and --metrics_list."""
