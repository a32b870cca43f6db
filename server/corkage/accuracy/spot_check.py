"""What the server and the process of its spot checks tell each other."""

from typing import Literal, NamedTuple

from corkage.verification.agreement import Agreement
from corkage.verification.spot_tally import SpotOutcome


class SpotCheck(NamedTuple):
    """What became of one live answer."""

    outcome: SpotOutcome
    outputs: tuple[Agreement, ...] = ()
    # This says how it differs or why it was skipped. Any caller may read it, so it holds none of the request's values.
    reason: str = ""
    # The request gets the right answer when it runs alone, so this setting is at fault and not the engine.
    blames: Literal["dynamic_batching", "padding"] | None = None
    # This is the same for the same request, so that one which is sent again and again counts once.
    request_hash: bytes = b""
