"""What should be served, what is, and the steps from one to the other."""

import os

# huggingface_hub, which this part uses, reads this variable when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
