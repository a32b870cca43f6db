"""Runs openvino-genai, and only ever in a child process, since it holds the interpreter and some inputs kill it."""
