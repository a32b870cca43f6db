"""What every transport applies to a call before a protocol sees it."""

from corkage.api.transport.auth import ApiKey
from corkage.api.transport.messages import SizeLimit
from corkage.api.transport.slow_clients import SlowClients
from corkage.config.server_settings import ServerSettings
from corkage.runtime.resources import Resources

_CONTROL_BYTES = 2**16


class Admission:
    """The API key, the limits on a message's size and pace, and the resources that calls are charged to."""

    def __init__(self, settings: ServerSettings, resources: Resources, key: ApiKey | None) -> None:
        self.settings, self.resources, self.key = settings, resources, key
        self.slow_clients = SlowClients(settings.client_timeout_seconds)
        self.tensor_limit = self.json_limit = SizeLimit(settings.max_request_bytes, "(--max_request_bytes)")
        if settings.max_json_bytes < settings.max_request_bytes:
            advice = "of JSON (--max_json_bytes); send large tensors as binary data"
            self.json_limit = SizeLimit(settings.max_json_bytes, advice)
        self.control_limit = SizeLimit(_CONTROL_BYTES, "for a call that carries no tensors and no model files")
