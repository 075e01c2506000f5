"""Make the layer answer to Oryx's import paths."""

import importlib
import sys

_LAYER = "gemsbok.compat.oryx"


def install_as_oryx() -> None:
    """Make `import oryx`, and the paths below it, give `gemsbok.compat.oryx` in this process.

    Call it before importing a library that imports Oryx. A second call does nothing. An Oryx
    that is installed is shadowed, but one that is already imported raises `RuntimeError`.
    """
    layer = importlib.import_module(_LAYER)
    if (other := sys.modules.get("oryx")) not in (None, layer):
        raise RuntimeError(
            f"Another Oryx is already imported ({other!r}), and code that holds it would sow "
            "values that Gemsbok can't see. Call install_as_oryx() before anything imports oryx."
        )
    for name in _modules_in("oryx"):  # an import of Oryx that failed leaves some behind
        del sys.modules[name]
    for name in _modules_in(_LAYER):
        sys.modules["oryx" + name.removeprefix(_LAYER)] = sys.modules[name]


def _modules_in(package: str) -> list[str]:
    return [name for name in list(sys.modules) if f"{name}.".startswith(f"{package}.")]
