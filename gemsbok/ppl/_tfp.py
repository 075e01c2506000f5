"""Import TensorFlow Probability's JAX substrate, or say why that fails."""

import warnings
from importlib import metadata
from pathlib import Path

from gemsbok._jaxpr.source import hide_frames_in


def explain_failure() -> str:
    """Why TFP didn't import, and the commands that mend it."""
    install = "pip install --force-reinstall --no-deps tfp-nightly"
    try:
        stable = metadata.version("tensorflow-probability")
    except metadata.PackageNotFoundError:
        return f"gemsbok.ppl needs a tfp-nightly that imports on this JAX. Run: {install}"
    return (
        f"tensorflow-probability {stable} doesn't import on this JAX, and its files replace those "
        f"of tfp-nightly. Run: pip uninstall tensorflow-probability && {install}"
    )


try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        import decorator
        import tensorflow_probability
        from tensorflow_probability.substrates import jax as tfp

        tfb, tfd = tfp.bijectors, tfp.distributions
except (ImportError, AttributeError) as error:
    raise ImportError(explain_failure()) from error

for package in (tensorflow_probability, decorator):  # the second wraps TFP's constructors
    hide_frames_in(Path(package.__file__).parent)


def is_from_tfp(value: object) -> bool:
    """Whether a class or a function is TFP's own, rather than a user's."""
    return getattr(value, "__module__", "").startswith("tensorflow_probability")
