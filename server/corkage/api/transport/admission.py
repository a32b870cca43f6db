"""What every transport applies to a call before a protocol sees it."""

from collections import Counter

from corkage.api.transport.auth import ApiKey
from corkage.api.transport.messages import SizeLimit
from corkage.api.transport.slow_clients import SlowClients
from corkage.api.transport.web_pages import Origins, OwnNames
from corkage.config.server_settings import ServerSettings
from corkage.core.disclosure import Disclosure
from corkage.errors import REFUSAL_REASONS, CorkageError
from corkage.runtime.byte_budget import ByteBudget
from corkage.telemetry.calls import CallObserver
from corkage.tensors.json_parsing import LONG_BYTES

_CONTROL_BYTES = 2**16


class Admission:
    """What all calls to one process share: the API key, the limits, the budget of bytes, and whatever observes them."""

    # These are set when the ports open. The second key guards only the OpenAI-style routes.
    key: ApiKey | None = None
    openai_key: ApiKey | None = None
    own_names: OwnNames | None = None
    observer: CallObserver | None = None

    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.budget = settings, ByteBudget(settings.max_bytes_in_flight // settings.workers)
        self.origins, self.disclosure = Origins(settings), Disclosure(is_open=settings.is_open)
        self.refusals: Counter[str] = Counter()
        self.slow_clients = SlowClients(settings.client_timeout_seconds)
        self.tensor_limit = self.json_limit = SizeLimit(settings.max_request_bytes, "(--max_request_bytes)")
        if settings.max_json_bytes < settings.max_request_bytes:
            advice = "of JSON (--max_json_bytes); send large tensors as binary data"
            self.json_limit = SizeLimit(settings.max_json_bytes, advice)
        # A body up to this size is within every limit, and cannot become much when it is parsed.
        self.short_bytes = min(LONG_BYTES - 1, self.json_limit.size)
        self.control_limit = SizeLimit(_CONTROL_BYTES, "for a call that carries no tensors and no model files")

    def failure(self, raised: Exception) -> CorkageError:
        """The error that the caller gets. It is counted if it turns the call away at a limit or for its key."""
        if reason := REFUSAL_REASONS.get(type(raised)):
            self.refusals[reason] += 1
        return self.disclosure.error(raised)
