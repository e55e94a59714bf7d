"""JPEG files that lack their end marker, which `cv2.imread` accepts and `cv2.imdecode` does not."""

import re
from collections import Counter

import numpy as np

from jitcaffe.opencv import load_cv2

START_MARKER = b"\xff\xd8"
_END_MARKER = b"\xff\xd9"
_SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08\x01(.{5})|\x0a\x02(.{7})|\x0c\x03(.{9})|\x0e\x04(.{11}))", re.DOTALL)
_COEFFICIENT_COUNT = 64
_RESTART_MARKERS = [bytes([0xFF, code]) for code in range(0xD0, 0xD8)]
# Arbitrary entropy-coded data, around every restart marker. One sequence alone can decode like zeros by chance.
_PROBES = [bytes(range(first, 0xFF)).join([b"", *_RESTART_MARKERS, b""]) for first in (0x35, 0x6B, 0xA5)]


def decode_without_end_marker(content: bytes, flags: int) -> np.ndarray | None:
    """The pixels, or None if more than the marker is missing. `flags` are those of `cv2.imdecode`.

    Given an end marker, libjpeg fills the rest of a truncated scan with grey. So the file is decoded again
    with data appended, which only a complete scan ignores.
    """
    content = content.removesuffix(_END_MARKER[:1])
    if not _has_all_scans(content):
        return None
    cv2 = load_cv2()
    pixels = cv2.imdecode(np.frombuffer(content + _END_MARKER, np.uint8), flags)
    for probe in _PROBES:
        probe_pixels = cv2.imdecode(np.frombuffer(content + probe + _END_MARKER, np.uint8), flags)
        if not np.array_equal(pixels, probe_pixels):
            return None
    return pixels


def _has_all_scans(content: bytes) -> bool:
    """Whether the scan headers cover the last bit of every coefficient. A progressive file has several scans."""
    _, _, main_image = content.rpartition(_END_MARKER)  # a thumbnail precedes it, with its own end marker
    coefficient_counts = Counter[int]()
    for match in _SCAN_HEADER.finditer(main_image):
        *components, first_coefficient, last_coefficient, bit_positions = b"".join(match.groups(b""))
        is_last_bit = bit_positions & 0x0F == 0
        for component_id in components[::2]:
            coefficient_counts[component_id] += last_coefficient - first_coefficient + 1 if is_last_bit else 0
    return set(coefficient_counts.values()) == {_COEFFICIENT_COUNT}
