"""Models that take text, speech or images through the OpenAI-style API. Each task is a row in `kinds`."""
