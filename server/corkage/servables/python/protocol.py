"""The messages between the server and a handler's process. Each is a tuple that starts with one of these words."""

# The server sends these commands.
START, EXECUTE, NEXT, ABANDON, FINALIZE = "start", "execute", "next", "abandon", "finalize"
# The process sends these replies. OUTPUTS comes with tensors. FAILED comes with whether the client is to blame, a
# message and a traceback.
STARTED, OUTPUTS, GENERATOR, FINISHED, FAILED = "started", "outputs", "generator", "finished", "failed"
