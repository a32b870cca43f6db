"""Where model files live: folders, buckets and the Hugging Face hub."""

import os

# huggingface_hub, which this part uses, reads this variable when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
