"""Whisper's tokens. The ids of text come first, then the end, then the other control tokens, and last the times."""

import re
from pathlib import Path

import openvino_genai as genai

from corkage.errors import UnreadableModel

# Control tokens are all written <|like this|>, so none is left in a text that is cut here.
_WITHIN_CONTROL_TOKEN = re.compile(r"(?<=<)(?=\|)")
_NO_VALUE = 2**31


class WhisperVocabulary:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = genai.Tokenizer(folder, ENABLE_MMAP=False)
        config = genai.WhisperGenerationConfig(folder / "generation_config.json")
        self.end = config.eos_token_id if config.eos_token_id >= 0 else self._tokenizer.get_eos_token_id()
        self.start, self.context = config.decoder_start_token_id, config.prev_sot_token_id
        self.transcribe, self.translate = config.transcribe_token_id, config.translate_token_id
        self.no_times = config.no_timestamps_token_id
        # No file names these two, but they lie next to that one in every Whisper.
        self.no_speech, self.first_time = self.no_times - 1, self.no_times + 1
        self.latest_first_time = self.first_time + config.max_initial_timestamp_index
        self.suppressed = [*config.suppress_tokens, *range(self.end + 1, self.first_time)]
        known = config.lang_to_id if config.is_multilingual else {}
        self.languages: dict[str, int] = {name.strip("<|>"): token for name, token in sorted(known.items())}
        if config.is_multilingual and not known:
            raise UnreadableModel("generation_config.json has no lang_to_id, and does not set is_multilingual to false")
        self.alignment_heads: list[tuple[int, int]] = config.alignment_heads
        self.longest_sequence: int = config.max_length if config.max_length < _NO_VALUE else 448

    def encode(self, text: str) -> list[int]:
        """What looks like a control token stays text."""
        encoded = (self._tokenizer.encode(each, add_special_tokens=False) for each in _WITHIN_CONTROL_TOKEN.split(text))
        return [token for each in encoded for token in each.input_ids.data[0].tolist()]

    def text_tokens(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token < self.end]

    def decode(self, tokens: list[int]) -> str:
        text_tokens = self.text_tokens(tokens)
        return str(self._tokenizer.decode(text_tokens)) if text_tokens else ""
