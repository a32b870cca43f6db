"""Tells a recording that ends before its own headers say it does. FFmpeg silently decodes whatever is there."""

import re
from collections.abc import Callable, Iterator

from corkage.runtime.turns import Interruptible

# A program that writes a WAV file to a pipe cannot know the size, and gives one of about 2 or 4 GiB.
_LEAST_PLACEHOLDER = 0x7F000000
_MP4_BOXES = (b"mdat", b"moov", b"moof")
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# MPEG 1 has the first of each, and MPEG 2 and 2.5 have the second.
_MP3_KILOBITS = (
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
)
_MP3_FRAME_SAMPLES = (1152, 576)
# An encoder may put this into the first frame. The flags at its end say that counts of frames and bytes follow.
_MP3_LENGTH = re.compile(rb"\0(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f](....)", re.DOTALL)


def is_cut_short(content: bytes) -> Interruptible[bool]:
    for end in _reader_for(content)(content):
        if end > len(content):
            return True
        yield
    return False


def _reader_for(content: bytes) -> Callable[[bytes], Iterator[int]]:
    """A reader gives the end of each part of the file, until it meets something that it does not know."""
    readers = {b"RIFF": _wav_ends, b"OggS": _ogg_ends, b"\x1a\x45\xdf\xa3": _webm_ends}
    return _mp4_ends if content[4:8] == b"ftyp" else readers.get(content[:4], _frame_ends)


def _wav_ends(content: bytes) -> Iterator[int]:
    at = 12
    while at < len(content):
        name, size = content[at : at + 4], int.from_bytes(content[at + 4 : at + 8], "little")
        if name == b"data":
            yield at + 8 + (size if size < _LEAST_PLACEHOLDER else 0)
            return
        yield at
        at += 8 + size + size % 2


def _ogg_ends(content: bytes) -> Iterator[int]:
    """A recorder that is still running has written no last page, so only a broken page tells."""
    at = 0
    while content.startswith(b"OggS", at):
        count = int.from_bytes(content[at + 26 : at + 27])
        yield (at := at + 27 + count + sum(content[at + 27 : at + 27 + count]))


def _mp4_ends(content: bytes) -> Iterator[int]:
    at = 0
    while (size := int.from_bytes(content[at : at + 4])) and at + 8 <= len(content):
        end = at + max(8, int.from_bytes(content[at + 8 : at + 16]) if size == 1 else size)
        # Some phones append data of their own, which is no box.
        yield end if content[at + 4 : at + 8] in _MP4_BOXES else at
        at = end


def _webm_ends(content: bytes) -> Iterator[int]:
    """A browser leaves the sizes of the segment and its clusters open, so then those of the blocks within tell."""
    at = 0
    while (size_at := _after_number(content, at)) and (start := _after_number(content, size_at)):
        name, unknown = content[at:size_at], 2 ** (7 * (start - size_at)) - 1
        size = int.from_bytes(content[size_at:start]) & unknown
        yield (at := start if size == unknown and name in (_SEGMENT, _CLUSTER) else start + size)
        if name == _SEGMENT and size != unknown:
            return


def _after_number(content: bytes, at: int) -> int | None:
    """The first set bit of one of WebM's numbers tells how many bytes it has."""
    return at + 9 - content[at].bit_length() if at < len(content) and content[at] else None


def _frame_ends(content: bytes) -> Iterator[int]:
    """For MP3 and bare AAC, which are a series of frames after a tag."""
    at = 0
    while content.startswith(b"ID3", at):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(content[at + 6 : at + 10])))
        yield (at := at + 10 + size)
    counted, frames = _MP3_LENGTH.search(content, at, at + 52), 0
    while size := _frame_size(content[at : at + 6]):
        frames += 1
        yield (at := at + size)
    if counted and frames < int.from_bytes(counted[1]) and len(content) - at < 6:
        yield len(content) + 1


def _frame_size(header: bytes) -> int:
    """0 if no frame starts so."""
    if len(header) < 6 or header[0] != 0xFF:
        return 0
    if header[1] & 0xF6 == 0xF0:
        return int.from_bytes(header[3:6]) >> 5 & 0x1FFF
    version, rate_index = header[1] >> 3 & 3, header[2] >> 2 & 3
    if header[1] & 0xE6 != 0xE2 or version == 1 or rate_index == 3:
        return 0
    rate, is_later = (44_100, 48_000, 32_000)[rate_index] >> {3: 0, 2: 1, 0: 2}[version], version != 3
    size = _MP3_FRAME_SAMPLES[is_later] * _MP3_KILOBITS[is_later][header[2] >> 4] * 125 // rate
    return size and size + (header[2] >> 1 & 1)
