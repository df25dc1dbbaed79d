"""What a file's own bytes say about whether it is whole.

FFmpeg reads as far as it can and reports no more. For several containers it even gives the
length of what is left as the file's duration.
"""

import itertools
import os
import re
from typing import IO, Any

TAG = re.compile(rb"\0*(ID3|TAG|APETAGEX|LYRICSBEGIN)")  # These may lie between MP3 or AAC frames.
ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
OGG_FIRST_PAGE, OGG_LAST_PAGE = re.compile(rb"OggS\0\x02\0{8}"), 4  # The latter is a flag.
MOST_LINKS = 10_000
EDGE = 2**17  # Bytes that hold a header, or the last two pages of an Ogg.


def size_of(file: IO[bytes]) -> int:
    return file.seek(0, os.SEEK_END)


def read_at(file: IO[bytes], position: int, count: int = EDGE) -> bytes:
    file.seek(max(position, 0))
    return file.read(count)


def stated_size(file: IO[bytes], form: str) -> int:
    """The bytes that the header says the file has, or 0. `form` is FFmpeg's name for its format."""
    head, size = read_at(file, 0), 0
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
    elif head.startswith((b"RF64", b"BW64")):
        size = int.from_bytes(head[20:28], "little")
    elif form == "w64":
        size = int.from_bytes(head[16:24], "little")
    elif form == "aiff":
        size = int.from_bytes(head[4:8])
    elif form == "au":
        size = int.from_bytes(head[8:12])
    elif form == "caf" and (chunk := head.find(b"data\0\0\0")) > 0:
        size = chunk + int.from_bytes(head[chunk + 4 : chunk + 12])
    elif form == "asf" and (chunk := head.find(ASF_PROPERTIES)) > 0:
        size = int.from_bytes(head[chunk + 40 : chunk + 48], "little")
    # A program that writes to a pipe cannot know the size, and states one near the largest.
    is_unknown = 0x7F000000 <= size <= 0x80010000 or 0xFFFF0000 <= size < 2**32 or size > 2**60
    return 0 if is_unknown else size


def starts_mid_frame(file: IO[bytes], form: str) -> bool:
    """Only the formats that can be played from any point are ever opened in that state."""
    head = read_at(file, 0)
    if form in ("mp3", "aac"):
        return not (TAG.match(head) or re.match(rb"\0*\xff[\xe0-\xff]|RIFF", head))
    return form == "mpegts" and b"G" not in (head[:1], head[4:5])  # Each packet begins with "G".


def ends_mid_frame(file: IO[bytes], form: str, last_packet: Any) -> bool:
    """Whether the container's last page, packet or block is incomplete."""
    tail = read_at(file, size_of(file) - EDGE)
    if form == "ogg":
        page = tail[tail.rfind(b"OggS\0") :]
        length = _ogg_page_size(page)
        if b"OggS\0" not in tail or len(page) < length:
            return True
        # A tag may follow the page that ends the stream. A live stream has no such page.
        return len(page) > length and not page[5] & OGG_LAST_PAGE
    if form == "mpegts":
        return b"G" not in (tail[-188:][:1], tail[-204:][:1])
    if form == "mpeg":
        packets = list(re.finditer(rb"\0\0\x01[\xbb-\xef](..)", tail, re.DOTALL))
        return not packets or packets[-1].end() + int.from_bytes(packets[-1][1]) > len(tail)
    if form == "matroska" and last_packet.pos is not None:
        # After the last block that FFmpeg gave, with its 4 bytes of header, another one begins.
        rest = read_at(file, last_packet.pos + 4 + last_packet.size, 2**20)
        is_cut = rest.startswith(b"\xa3") and len(rest) < _block_size(rest)
        return is_cut or ends_unwritten(file)
    return False


def ends_unwritten(file: IO[bytes]) -> bool:
    """Whether it ends in zeros, as a download does that was given its full size in advance."""
    return not any(read_at(file, size_of(file) - 4096))


def ogg_links(file: IO[bytes]) -> list[range]:
    """The bytes of each link of a chained Ogg. Any other file is one link."""
    starts, size, page_end = [0], size_of(file), 0
    for base in range(0, size if read_at(file, 0, 4) == b"OggS" else 0, EDGE):
        for found in OGG_FIRST_PAGE.finditer(read_at(file, base, EDGE + 13)):
            # A link begins with the first pages of all its tracks, one after another.
            if (start := base + found.start()) > page_end and len(starts) < MOST_LINKS:
                starts.append(start)
            page_end = start + _ogg_page_size(read_at(file, start, 27 + 255))
    return [range(start, end) for start, end in itertools.pairwise([*starts, size])]


def _ogg_page_size(page: bytes) -> int:
    """A page has a header of 27 bytes that ends in a count, that many sizes, and the data."""
    count = int.from_bytes(page[26:27])
    return 27 + count + sum(page[27 : 27 + count])


def _block_size(block: bytes) -> int:
    """A Matroska block has an id, a size whose leading zero bits count its bytes, and the data."""
    length = 9 - int.from_bytes(block[1:2]).bit_length()
    return 1 + length + int.from_bytes(block[1 : 1 + length]) % (1 << 7 * length)
