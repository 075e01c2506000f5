"""Refuse a program that makes two draws from one key: they wouldn't be independent.

`follow` walks the program and gives each key one of the `labels`. `numbers` works out the integers
that are folded into keys or that index them, and `chain` the keys that a scan carries. `ledger`
then looks for a label that was used twice. `keyless` refuses randomness that no key explains.
"""

from gemsbok.ppl._density.keys.follow import check_keys, default_key_type
from gemsbok.ppl._density.keys.keyless import check_repeatable
from gemsbok.ppl._density.keys.ledger import KeyReuse

__all__ = ["KeyReuse", "check_keys", "check_repeatable", "default_key_type"]
