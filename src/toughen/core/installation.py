"""The error for a feature whose dependencies the light distribution lacks."""

import importlib.util

from toughen.core.errors import ToughenError

# The decoders of the `formats` extra in light/pyproject.toml.
FORMATS_INSTALL_COMMAND = "pip install imagecodecs pillow-heif pypdfium2 resvg-py"


class MissingDependencyError(ToughenError, ImportError):
    """A feature needs the full distribution."""


def require_full_installation(feature: str) -> None:
    """Raise `MissingDependencyError` unless torch is installed. `feature` is the subject of the message."""
    if importlib.util.find_spec("torch") is None:
        raise MissingDependencyError(
            f"{feature} needs torch, which is not installed. The light install only runs `predict` and `serve` on a "
            "MODEL.zip. For the full install, run `pip uninstall toughen-light`, and then `pip install .` in a clone "
            "of toughen."
        )
