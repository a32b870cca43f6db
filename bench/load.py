"""The event loop on which benchmarks send their load."""

import uvloop

# One loop serves a whole benchmark, so that a client's connections can outlast a round.
run = uvloop.new_event_loop().run_until_complete
