"""Refuse a program that makes two draws from one key: they wouldn't be independent.

In `normal(key) + normal(key)` both draws are the same number, so a density that took them for
independent would be wrong. `check_keys` in `follow` is the place to start. It walks the program and
gives each key one of the `labels`, which are equal exactly when the keys are. It is helped by:

- `primitives`, for what split, fold_in and indexing do to labels;
- `numbers`, for the integers that are folded into keys or that index them, in each step and shard;
- `chain`, for the keys that a scan carries.

`ledger` then looks for a label that was used twice. `keyless` refuses randomness that has no key.
A while loop has no known number of passes, so `check_tries` checks its body by induction.
"""

from gemsbok.ppl._density.keys.follow import check_keys, check_tries, default_key_type
from gemsbok.ppl._density.keys.keyless import check_repeatable
from gemsbok.ppl._density.keys.ledger import KeyReuse

__all__ = ["KeyReuse", "check_keys", "check_repeatable", "check_tries", "default_key_type"]
