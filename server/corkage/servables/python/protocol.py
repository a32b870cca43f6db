"""What the server and a handler's process say to each other. Each message is a tuple that starts with one of these."""

# To the process.
START, EXECUTE, NEXT, ABANDON, FINALIZE = "start", "execute", "next", "abandon", "finalize"
# From it. OUTPUTS comes with tensors, and FAILED with whose fault it is, a message and a traceback.
STARTED, OUTPUTS, GENERATOR, FINISHED, FAILED = "started", "outputs", "generator", "finished", "failed"
