"""Compiles a model file into ports and inference slots."""

import os

# Importing OpenVINO sends a usage event unless this is set first, and every such import is within this package.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
