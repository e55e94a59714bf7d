"""Save the benchmarks' times as a baseline, or fail if any has become slower than it.

    python bench/regression.py save [pytest's arguments]
    python bench/regression.py check [pytest's arguments]

Noise only ever adds time, so a benchmark's time is its minimum over all runs. One that appears slower is repeated
in a new process, and is a regression only if it is slower every time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BENCH_DIRECTORY = Path(__file__).resolve().parent

# With several threads, times also depend on which cores the system happens to choose.
ENVIRONMENT = {"NUMBA_NUM_THREADS": "1", **os.environ}


def run_benchmarks(selection, pytest_arguments, seconds, only=None):
    """Return the minimum seconds of each benchmark. `only` restricts `selection` to those node IDs."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.json")
        command = [sys.executable, "-m", "pytest", "-q", "--no-header", "-m", "not peer", "--benchmark-quiet"]
        command += [f"--benchmark-json={report}", f"--benchmark-max-time={seconds}", "--benchmark-min-time=0.0002"]
        command += [*selection, *pytest_arguments, *(f"--only={name}" for name in only or ())]
        process = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
        if process.returncode or not report.read_text():
            sys.exit(f"{process.stdout}{process.stderr}The benchmarks did not run.")
        results = json.loads(report.read_text())["benchmarks"]
        return {result["fullname"]: result["stats"]["min"] for result in results}


def save_baseline(run, arguments):
    runs = [run(arguments.seconds) for _ in range(arguments.runs)]
    arguments.baseline.parent.mkdir(parents=True, exist_ok=True)
    baseline = {name: min(times[name] for times in runs) for name in runs[0]}
    arguments.baseline.write_text(json.dumps(baseline, indent=1))
    print(f"Saved {len(runs[0])} times in {arguments.baseline}.")


def find_regressions(times, baseline, max_slowdown):
    return [name for name in times if name in baseline and times[name] > (1 + max_slowdown) * baseline[name]]


def check_baseline(run, arguments):
    """Return an error message, or None if there is no regression."""
    if not arguments.baseline.exists():
        return f"There is no baseline in {arguments.baseline}; run `save` first."
    baseline = json.loads(arguments.baseline.read_text())
    times = run(arguments.seconds)
    if not times.keys() & baseline.keys():
        return f"None of these benchmarks is in {arguments.baseline}."
    for attempt in range(1, arguments.retries + 1):
        if suspects := find_regressions(times, baseline, arguments.allowed):
            print(f"Running {len(suspects)} again.", flush=True)
            new_times = run(arguments.seconds * min(1 + attempt, 4), suspects)
            times |= {name: min(times[name], new_times[name]) for name in suspects}
    for name in times.keys() - baseline.keys():
        print(f"Not in the baseline: {name}")
    regressions = find_regressions(times, baseline, arguments.allowed)
    for name in regressions:
        old, new = baseline[name] * 1e3, times[name] * 1e3
        print(f"SLOWER by {new / old - 1:.0%}: {name} takes {new:.4g} ms, and took {old:.4g} ms")
    summary = f"{len(regressions)} of {len(times.keys() & baseline.keys())} benchmarks are slower."
    if regressions:
        return summary
    print(summary)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("action", choices=["save", "check"])
    parser.add_argument("--baseline", type=Path, default=BENCH_DIRECTORY.parent / ".benchmarks" / "baseline.json")
    parser.add_argument("--allowed", type=float, default=0.15, help="the maximum relative slowdown (default: 0.15)")
    parser.add_argument("--seconds", type=float, default=0.25, help="the time for each benchmark (default: 0.25)")
    parser.add_argument("--runs", type=int, default=3, help="the number of runs for a baseline (default: 3)")
    parser.add_argument("--retries", type=int, default=6, help="maximum repeats of a slower benchmark (default: 6)")
    arguments, pytest_arguments = parser.parse_known_args()
    paths = [Path(argument.partition("::")[0]).resolve() for argument in pytest_arguments]
    has_paths = any(path.exists() and path.is_relative_to(BENCH_DIRECTORY) for path in paths)

    def run(seconds, only=None):
        return run_benchmarks([] if has_paths else [BENCH_DIRECTORY], pytest_arguments, seconds, only)

    action = save_baseline if arguments.action == "save" else check_baseline
    return action(run, arguments)


if __name__ == "__main__":
    sys.exit(main())
