"""Judge Gemsbok on many generated programs: python -m tests.generators simulators --count 3000."""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.generators.verdict import Verdict
from tests.generators.worker import ORACLES, PREFIX

ROOT = Path(__file__).parents[2]
# JAX keeps what it compiles, so a process is replaced after this many programs.
SEEDS_PER_PROCESS = 150


def verdicts(family: str, seeds: range, checkout: str) -> Iterator[tuple[int, Verdict]]:
    """Check seeds in another process. If it dies, that seed crashed, and a new one carries on."""
    seed = seeds.start
    while seed < seeds.stop:
        arguments = [family, str(seed), str(seeds.stop), checkout]
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(
                [sys.executable, "-m", "tests.generators.worker", *arguments],
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            ) as worker,
        ):
            for line in worker.stdout:
                if line.startswith(PREFIX):
                    yield seed, Verdict(*json.loads(line.removeprefix(PREFIX)))
                    seed += 1
            if seed < seeds.stop:
                status = worker.wait()
                errors.seek(0)
                last_words = errors.read()[-3000:]
                yield seed, Verdict("crashed", f"The process ended with {status}:\n{last_words}")
                seed += 1


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.generators", description=__doc__)
    parser.add_argument("family", choices=ORACLES)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000, help="how many seeds to check")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to run at once")
    parser.add_argument("--checkout", type=Path, help="judge the gemsbok in this other folder")
    parser.add_argument("--log", type=Path, help="write every verdict here, as lines of JSON")
    options = parser.parse_args()
    if options.start < 0 or options.count < 1 or options.jobs < 1:
        parser.error("--start can't be negative, and --count and --jobs must be at least 1")
    if options.checkout and not (options.checkout / "gemsbok").is_dir():
        parser.error(f"{options.checkout} has no gemsbok folder")
    return options


def main() -> int:
    options = parse_options()
    checkout = str(options.checkout.resolve()) if options.checkout else ""
    seeds = range(options.start, options.start + options.count)
    size = min(SEEDS_PER_PROCESS, -(-len(seeds) // options.jobs))
    totals: Counter[str] = Counter()
    lock = threading.Lock()
    if options.log:
        options.log.write_text("")

    def run(first: int) -> None:
        for seed, verdict in verdicts(options.family, seeds[first : first + size], checkout):
            with lock:
                totals[verdict.kind] += 1
                if verdict.is_failure:
                    print(f"Seed {seed}: {verdict.kind}\n{verdict.detail}\n", flush=True)
                if options.log:
                    with options.log.open("a") as log:
                        print(json.dumps({"seed": seed, **verdict._asdict()}), file=log)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(run, range(0, len(seeds), size)))
    print(
        f"{len(seeds)} {options.family}: {totals['right']} right, {totals['refused']} refused "
        f"({totals['refused'] / len(seeds):.1%}), {totals['wrong']} wrong, "
        f"{totals['crashed']} crashed"
    )
    return int(totals["wrong"] + totals["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
