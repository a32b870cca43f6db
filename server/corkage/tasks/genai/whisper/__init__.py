"""Runs Whisper step by step, since openvino-genai's pipeline tells neither its tokens nor how sure it is of them."""
