"""The messages between the server and a handler's process. Each is a tuple that starts with one of these words."""

from collections.abc import Awaitable, Callable

from corkage.runtime.children.channel import Message

# The server sends these commands.
START, EXECUTE, NEXT, ABANDON, FINALIZE = "start", "execute", "next", "abandon", "finalize"
# The process sends these replies. OUTPUTS comes with tensors. FAILED comes with the code of the error that the client
# is to get, a message and a traceback.
STARTED, OUTPUTS, GENERATOR, FINISHED, FAILED = "started", "outputs", "generator", "finished", "failed"
# Either side may give up a call by its number. Both that call and the cancellation are then answered with CANCELLED.
CANCEL, CANCELLED = "cancel", "cancelled"

# On a second channel, the process asks these of other models, each after its number. The reply is OUTPUTS, METADATA, or
# else REFUSED with an HTTP status, a message and a code.
INFER, METADATA, REFUSED = "infer", "metadata", "refused"

# This answers such a question. It also gets the name of the servable that asks.
AnswerHandler = Callable[[str, Message], Awaitable[Message]]
