"""The text files that list images, HDF5 files or class names."""

import os
import re

from jitcaffe.errors import DataError
from jitcaffe.formats import FilePath, open_for_reading
from jitcaffe.formats.files import HEAD_SIZE, check_file_signature, decode_text, is_binary

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_UNDECODED_CHARACTER = re.compile("[\udc80-\udcff\ufffd]")


def decode_listing(content: bytes) -> str:
    """The text of a list file, with its paths in the file system's encoding."""
    return os.fsdecode(_decode_list_text(content).encode(errors="surrogateescape"))


def _decode_list_text(content: bytes) -> str:
    text = decode_text(content)
    head = text[:HEAD_SIZE].encode(errors="surrogateescape")
    if is_binary(head) or "\0" in text:
        raise DataError("it is a binary file, or text in neither UTF-8 nor UTF-16 with a byte-order mark")
    check_file_signature(head.strip())
    return text


def read_class_names(path: FilePath, class_count: int) -> list[str]:
    """The names of `class_count` classes, one a line. Blank lines count only if the names alone are too few."""
    with open_for_reading(path, "labels") as file:
        lines = [line.strip() for line in _decode_list_text(file.read()).rstrip().split("\n")]
        for line_number, line in enumerate(lines, 1):
            if _UNDECODED_CHARACTER.search(line):
                raise DataError(f"line {line_number} is not valid UTF-8 or UTF-16; save the file as UTF-8")
    names = lines if len(lines) == class_count else list(filter(None, lines))
    if len(names) != class_count:
        advice = "it needs one line per class, from class 0, with no header and including any background class"
        raise DataError(f"{path} names {len(names)} classes, but the net has {class_count}; {advice}")
    return names


def read_image_list(path: FilePath, truncate_labels: bool = False) -> list[tuple[str, int]]:
    """The lines of `path label`. In a list without any labels, each is 0.

    A fractional label is an error, unless `truncate_labels` rounds it towards zero.
    """
    with open_for_reading(path, "a list of images") as file:
        entries = []
        unlabelled_line_numbers = []
        for line_number, line in enumerate(map(str.strip, decode_listing(file.read()).split("\n")), 1):
            words = line.rsplit(None, 1)
            if len(words) == 2 and _NUMBER.fullmatch(words[1]):
                label = float(words[1])
                if not -(2**31) <= label < 2**31:
                    raise DataError(f"line {line_number}: the label {words[1]} does not fit in 32 bits")
                if not (label.is_integer() or truncate_labels):
                    advice = "HDF5Data reads real-valued labels, and convert_imageset -truncate_labels drops fractions"
                    raise DataError(f"line {line_number}: the label {words[1]} is not an integer; {advice}")
                entries.append((words[0], int(label)))
            elif line:
                unlabelled_line_numbers.append(line_number)
                entries.append((line, 0))
        if 0 < len(unlabelled_line_numbers) < len(entries):
            raise DataError(f"line {unlabelled_line_numbers[0]} does not end in a label, as other lines do")
    return entries


def read_file_list(path: FilePath) -> list[str]:
    """Paths, one a line or separated by spaces."""
    with open_for_reading(path, "a list of HDF5 files") as file:
        lines = [line.strip() for line in decode_listing(file.read()).split("\n")]
    paths: list[str] = []
    for line in filter(None, lines):
        paths += line.split() if _has_several_paths(line) else [line]
    return paths


def _has_several_paths(line: str) -> bool:
    return len(line.split()) > 1 and not os.path.isfile(line) and os.path.isfile(line.split()[0])
