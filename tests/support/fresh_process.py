"""Runs a script in a new interpreter, to test state that a process initialises only once."""

import subprocess
import sys

from processes import create_environment


def capture_output_lines(script, **variables):
    """Run `script`, which may import test modules, and return the lines of its stdout and stderr."""
    variables = create_environment(**{"GLOG_minloglevel": "0"} | variables)
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout.splitlines()
