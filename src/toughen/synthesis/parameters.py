"""The parameters of an `Augmentation`, which its name does not express, as JSON values and in variant names."""

import json
import zlib
from dataclasses import MISSING, asdict, fields, is_dataclass
from typing import Any

from toughen.synthesis.config import MINE, Augmentation


def get_custom_parameters(augmentation: Augmentation) -> dict[str, Any]:
    """Return the parameters of `augmentation` that differ from their defaults, as JSON values by name."""
    parameters = {}
    for name, value in _get_changed_fields(augmentation).items():
        parameters[name] = asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
    return json.loads(json.dumps(parameters))


def restore_augmentation(name: str, parameters: dict[str, Any]) -> Augmentation:
    """Return the augmentation called `name`, with `parameters` as `get_custom_parameters` returned them."""
    if parameters.get("ranges"):
        from toughen.render.placement import PlacementRanges  # Imports numba.
        from toughen.render.scene_ranges import SceneRanges

        ranges = _convert_lists_to_tuples(parameters["ranges"])
        if ranges["placement"]:
            ranges["placement"] = PlacementRanges(**_convert_lists_to_tuples(ranges["placement"]))
        parameters = parameters | {"ranges": SceneRanges(**ranges)}
    return Augmentation.parse(name, **parameters)


def add_mining(augmentation: Augmentation) -> Augmentation:
    """Return `augmentation` with hard example mining added and its parameters unchanged."""
    return Augmentation.parse(f"{augmentation.name}+{MINE}", **_get_changed_fields(augmentation))


def format_variant_name(augmentation: Augmentation) -> str:
    """Return a directory name that identifies `augmentation` with its parameters, such as `rfc,rfc_radius=0.25`."""
    parts = [augmentation.name]
    for name, value in get_custom_parameters(augmentation).items():
        text = f"{zlib.crc32(json.dumps(value).encode()):08x}" if isinstance(value, dict) else value
        parts.append(f"{name}={text}")
    return ",".join(parts)


def _get_changed_fields(augmentation: Augmentation) -> dict[str, Any]:
    # The fields without a default are the stages, which the name determines.
    defaults = {field.name: field.default for field in fields(augmentation) if field.default is not MISSING}
    return {name: getattr(augmentation, name) for name in defaults if getattr(augmentation, name) != defaults[name]}


def _convert_lists_to_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
