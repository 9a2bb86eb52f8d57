"""Synthesize the hard examples that an image classifier lacks, train on them, and measure the gain.

`__init__.pyi` lists the public names. Each is imported on first use, so `import toughen` loads no torch.
"""

import os as _os

import lazy_loader

__version__ = "0.3.0"

# onnxruntime's official builds send telemetry with a device ID. They read this variable once, when they are imported.
_os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# The hub's client otherwise reports the torch version and the calling tool with each download.
_os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Import the public `name`. In the light install, replace the error of one that needs the full install."""
    try:
        return _import_attribute(name)
    except ModuleNotFoundError:
        from toughen.core.installation import require_full_installation

        require_full_installation(f"toughen.{name}")
        raise
