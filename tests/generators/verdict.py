"""What an oracle says of one generated program."""

from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    """The `detail` of a failure says what went wrong, and holds the program's source text."""

    kind: Literal["right", "refused", "wrong", "crashed"]
    detail: str = ""

    @property
    def is_failure(self) -> bool:
        return self.kind in ("wrong", "crashed")
