"""What a WAV file's header promises. FFmpeg silently takes the file's own size where the header's is larger."""

# A program that writes to a pipe cannot know the size, and gives one of about 2 or 4 GiB.
_LEAST_PLACEHOLDER = 0x7F000000
# Real files have a handful of chunks before their samples.
_MOST_CHUNKS = 1000


def lacks_samples(content: bytes) -> bool:
    if content[:4] != b"RIFF":
        return False
    start = 12
    for _ in range(_MOST_CHUNKS):
        name, size = content[start : start + 4], int.from_bytes(content[start + 4 : start + 8], "little")
        start += 8
        if name == b"data":
            return len(content) - start < size < _LEAST_PLACEHOLDER
        start += size + size % 2
    return False
