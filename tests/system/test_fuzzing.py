"""A sample of seeds for each target in support/fuzzing.py."""

import re
import signal
import sys
from pathlib import Path

import pytest
from processes import run_process


def run_fuzzer(target_name, count):
    return run_process(
        [sys.executable, Path(__file__).parents[1] / "support" / "fuzzing.py", target_name, "0", str(count)]
    )


@pytest.mark.parametrize(
    ("target_name", "count"), [("layer", 300), ("prototxt", 60), ("caffemodel", 200), ("datum", 200)]
)
def test_fuzzed_input_gives_correct_result_or_jitcaffe_error(target_name, count):
    result = run_fuzzer(target_name, count)
    assert result.returncode == 0, result.stdout.partition("FAILED")[2] or result.stdout[-300:] + result.stderr[:3000]
    passed_count, error_count, _ = map(int, re.findall(r"\d+", result.stdout.splitlines()[-1]))
    assert min(passed_count, error_count) > count / 20


def test_guard_pages_detect_one_element_overrun():
    assert run_fuzzer("overrun", 1).returncode in (-signal.SIGSEGV, -signal.SIGBUS)
