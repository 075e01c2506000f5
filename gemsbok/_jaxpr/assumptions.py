"""Check what we assume of a library, on a version of it that we haven't tested."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

Check = Callable[[], bool]


@dataclass
class Assumptions:
    """What we rely on in one library, beyond what its documentation promises.

    Each check is a quick function that says whether one assumption still holds, and its docstring
    states that assumption. The tests run them all, each under its own name. Users run them only
    on a version newer than `newest_tested`, once, at first use.
    """

    library: str
    version: str
    newest_tested: str
    checks: list[Check] = field(default_factory=list)
    is_checked: bool = False

    def that(self, check: Check) -> Check:
        """Add a check. Use it as a decorator."""
        self.checks.append(check)
        return check

    def check_if_untested(self) -> None:
        """Raise if the version is newer than any that was tested, and an assumption fails on it."""
        if self.is_checked or _numbers(self.version) <= _numbers(self.newest_tested):
            return
        self.is_checked = True  # the checks themselves may come back here
        for check in self.checks:
            try:
                if not check():
                    raise AssertionError(check.__name__)
            except Exception as error:
                self.is_checked = False
                raise RuntimeError(
                    f"Gemsbok could give wrong numbers with {self.library} {self.version}, where "
                    f"this no longer holds: {check.__doc__} Install {self.library} "
                    f"{self.newest_tested}, the newest that is tested, or a newer Gemsbok."
                ) from error


def _numbers(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", version.partition("+")[0])]
