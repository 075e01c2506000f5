"""A quick share of the generated functions. `make fuzz` runs thousands."""

from collections import Counter

from tests.generators.check_inverse import check


def test_generated_functions_are_inverted_rightly_or_refused():
    verdicts = {seed: check(seed) for seed in range(60)}
    failures = [f"Seed {seed}: {v.detail}" for seed, v in verdicts.items() if v.is_failure]
    assert not failures, "\n\n".join(failures)
    assert Counter(verdict.kind for verdict in verdicts.values())["right"] >= 35
