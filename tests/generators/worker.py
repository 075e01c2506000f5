"""Check a range of seeds in this process, and print each verdict as a line of JSON."""

import faulthandler
import gc
import importlib
import json
import sys
import traceback

from tests.generators.verdict import Verdict

ORACLES = {
    "simulators": "tests.generators.check_density",
    "recoveries": "tests.generators.check_recovery",
    "functions": "tests.generators.check_inverse",
}
PREFIX = "verdict: "  # sets our lines apart from whatever a library prints
_MOST_SECONDS = 300  # for one program; a longer wait ends the process, and counts as a crash


def main(family: str, start: int, stop: int, checkout: str) -> None:
    if checkout:
        sys.path.insert(0, checkout)
    gc.set_threshold(100_000, 50, 100)  # each full collection walks all of JAX's caches
    jax = importlib.import_module("jax")
    jax.config.update("jax_disable_most_optimizations", True)  # each program runs only once
    jax.config.update("jax_traceback_in_locations_limit", 0)
    check = importlib.import_module(ORACLES[family]).check
    for seed in range(start, stop):
        faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
        try:
            verdict = check(seed)
        except Exception:
            verdict = Verdict("crashed", f"The oracle itself raised:\n{traceback.format_exc()}")
        print(PREFIX + json.dumps(verdict), flush=True)
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
