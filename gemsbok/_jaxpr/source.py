"""Find the user's file and line behind an equation."""

import os
import re
import traceback
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.extend import source_info_util

_LIBRARIES = {"decorator", "gemsbok", "jax", "numpy", "scipy", "tensorflow_probability"}


def hide_frames_in(folder: str | Path) -> None:
    """Treat the code in a folder as a library's, so that no message points into it."""
    source_info_util.register_exclusion(f"{folder}{os.sep}")


hide_frames_in(Path(__file__).parent.parent)


@dataclass(frozen=True, eq=False)
class Location:
    """Where an operation was written. `str` gives "file:line", and is only then paid for.

    An equation inside a library's jit has no user frame, so it defers to the call around it.
    """

    info: Any
    caller: "Location | None" = None

    @classmethod
    def here(cls) -> "Location":
        """The user's line that is running, or that the equation being replayed came from."""
        return cls(source_info_util.current())

    @property
    def nearest(self) -> "Location":
        """This location if it has a line of the user's, or else that of the nearest caller."""
        is_final = self.caller is None or source_info_util.summarize(self.info)
        return self.caller.nearest if self.caller and not is_final else self

    def applied(self) -> AbstractContextManager[Any]:
        """Have what is bound inside a block count as written here."""
        info = self.nearest.info
        return source_info_util.user_context(
            info.traceback if source_info_util.summarize(info) else None
        )

    def __str__(self) -> str:
        summary = source_info_util.summarize(self.info)
        if found := re.match(r"(.+?:\d+)(:\d+)? \(", summary):
            return found[1]
        return str(self.caller) if self.caller else "an unknown line"


def line_in(error: BaseException) -> str:
    """The user's last line in an error's traceback."""
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return places[-1] if places else "an unknown line"
