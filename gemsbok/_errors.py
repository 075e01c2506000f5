"""The errors that users catch, and wording that several of them share."""

import difflib
from collections.abc import Hashable, Iterable


class NonInvertibleError(ValueError):
    """The function loses information, or no rule recovers its input.

    `operation` and `location` name the operation at fault and its "file:line", if one is.
    `unresolved` holds the positions, among the argument's leaves, of those left unknown. `surplus`
    is true if all of them were recovered, but some outputs were left over.
    """

    __module__ = "gemsbok"

    def __init__(
        self,
        *args: object,
        operation: str | None = None,
        location: str | None = None,
        unresolved: tuple[int, ...] = (),
        surplus: bool = False,
    ) -> None:
        super().__init__(*args)
        self.operation, self.location = operation, location
        self.unresolved, self.surplus = unresolved, surplus


class NoDensityError(ValueError):
    """The program's result has no density, or none that can be derived exactly."""

    __module__ = "gemsbok"


def suggest(name: Hashable, known: Iterable[Hashable]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or else lists them."""
    by_text = {str(candidate): candidate for candidate in known}
    if not by_text:
        return "There are none."
    for nearest in difflib.get_close_matches(str(name), by_text, n=1):
        return f"Did you mean {by_text[nearest]!r}?"
    shown = ", ".join(repr(candidate) for candidate in list(by_text.values())[:10])
    return f"The names are: {shown}{', ...' if len(by_text) > 10 else ''}."
