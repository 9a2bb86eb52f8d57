"""timm's networks, by name, from the Hugging Face hub or from a directory. Importing this module imports timm."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

from toughen.core.errors import ToughenError, format_suggestion
from toughen.models.backbones.backbone import Architecture, Backbone
from toughen.models.backbones.dinov2 import Dinov2Backbone, is_native_dinov2
from toughen.models.backbones.frozen_backbone import FrozenBackbone
from toughen.models.backbones.hub_errors import make_unavailable_error

# The hub's HTTP client passes this timeout to poll(), which overflows above 24 days.
hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)

_HUB_PREFIXES = ("hf-hub:", "hf_hub:")


class TimmSource(NamedTuple):
    """The timm model to which a `--model` resolves.

    Attributes:
        name: The name as `timm.create_model` takes it, with any tag or prefix.
        architecture_name: The name of the architecture alone.
        arguments: The keyword arguments that the model's config.json passes to the architecture.
        config: timm's pretrained configuration.
    """

    name: str
    architecture_name: str
    arguments: dict[str, Any]
    config: dict[str, Any]

    @property
    def input_size(self) -> int:
        """The input side in pixels at which the weights were trained."""
        return (self.config.get("input_size") or timm.models.PretrainedCfg.input_size)[-1]

    @property
    def fixed_size(self) -> int | None:
        """The input side in pixels of a network that is built for one input size, otherwise None."""
        return self.input_size if self.config.get("fixed_input_size") else None

    def get_arguments(self, input_size: int) -> dict[str, Any]:
        """Return the keyword arguments that build the network for images of `input_size` pixels."""
        arguments: dict[str, Any] = {}
        # timm's defaults differ from the networks for which these weights were trained, as its own notes state.
        if any("quickgelu" in note.lower() for note in self.config.get("notes") or ()):
            arguments["act_layer"] = "quick_gelu"
        is_dinov3 = self.architecture_name.startswith("vit_") and "dinov3" in self.architecture_name
        if is_dinov3 and not self.config.get("num_classes"):
            arguments["global_pool"] = "token"
        return arguments | self.arguments | ({"img_size": input_size} if self.fixed_size else {})


def resolve_timm_source(model: str, registered_names: tuple[str, ...] = ()) -> TimmSource:
    """Resolve a model's name and read its configuration.

    Args:
        model: A name from timm, `hf-hub:OWNER/NAME`, or a directory that timm saved.
        registered_names: The other valid names, which the error for an unknown name lists.

    Returns:
        The model's source.

    Raises:
        ToughenError: If `model` is unknown, or its configuration is unavailable or not timm's.
    """
    is_on_hub = model.startswith(_HUB_PREFIXES)
    if timm.is_model(model) and not is_on_hub and ("." not in model or _has_known_tag(model)):
        return TimmSource(model, model.partition(".")[0], {}, timm.models.get_pretrained_cfg(model).to_dict())
    if not is_on_hub and not os.path.isdir(model):
        raise ToughenError(
            f"Unknown model {model!r}.{format_suggestion(model, [*registered_names, *timm.list_models()])} "
            f"Choose {', '.join(registered_names)}, a name from timm.list_models(), hf-hub:OWNER/NAME or a directory."
        )
    try:
        config, architecture_name, arguments = (
            load_model_config_from_hf(model.partition(":")[2]) if is_on_hub else load_model_config_from_path(model)
        )
    except (KeyError, ValueError) as error:
        if isinstance(error, OSError | hub_errors.HFValidationError):
            raise make_unavailable_error(model, error) from error
        raise ToughenError(f"The config.json of {model} is not one of timm's. Choose a model saved by timm.") from error
    except Exception as error:  # The hub's client raises many unrelated exception types.
        raise make_unavailable_error(model, error) from error
    tagged_name = f"{architecture_name}.{config.get('tag')}"
    if _has_known_tag(tagged_name):
        # The config.json of timm's own weights omits the notes, and often the license.
        registered_config = timm.models.get_pretrained_cfg(tagged_name).to_dict()
        config |= {key: config.get(key) or registered_config.get(key) for key in ("notes", "license")}
    return TimmSource(model if is_on_hub else f"local-dir:{model}", architecture_name, arguments, config)


def make_timm_architecture(source: TimmSource, input_size: int, frozen: bool) -> Architecture:
    """Describe a timm network for one input size.

    Args:
        source: The network.
        input_size: The requested side in pixels. It is rounded up to a multiple of the patch size, because a
            transformer would ignore the pixels that its patches do not cover.
        frozen: Whether the weights are excluded from training.

    Returns:
        The architecture.
    """
    try:
        with torch.device("meta"):
            network = timm.create_model(source.architecture_name, **source.arguments)
    except NotImplementedError:  # Some constructors compute with the weights, which the meta device cannot do.
        network = timm.create_model(source.architecture_name, **source.arguments)
    patch_size = getattr(getattr(network, "patch_embed", None), "patch_size", 1)
    if isinstance(patch_size, tuple | list):
        patch_size = patch_size[-1]
    input_size += -input_size % patch_size
    return Architecture(source.architecture_name, input_size, frozen, source.get_arguments(input_size))


def build_timm_backbone(architecture: Architecture, pretrained_source: TimmSource | None = None) -> Backbone:
    """Build a backbone around a timm network.

    Args:
        architecture: The network, its input size and whether it is frozen.
        pretrained_source: The source of the weights. Without it they are random.

    Returns:
        The backbone.

    Raises:
        ToughenError: If the weights are unavailable, or the network does not support the input size.
    """
    network = create_timm_network(architecture, pretrained_source)
    if is_native_dinov2(architecture):
        return Dinov2Backbone(architecture, network)
    mean, std = tuple(network.pretrained_cfg["mean"]), tuple(network.pretrained_cfg["std"])
    backbone_class = FrozenBackbone if architecture.frozen else Backbone
    return backbone_class(architecture, network, _probe_feature_dim(network, architecture), mean, std)


def create_timm_network(
    architecture: Architecture, pretrained_source: TimmSource | None = None, class_count: int = 0
) -> Any:
    """Call `timm.create_model`.

    Args:
        architecture: The network's name and arguments.
        pretrained_source: The source of the weights. Without it they are random.
        class_count: The number of logits. With 0, the network ends in its pooled features.

    Returns:
        The network.

    Raises:
        ToughenError: If `pretrained_source` has no weights, or they cannot be read.
    """
    if pretrained_source is None:
        return timm.create_model(architecture.name, num_classes=class_count, **architecture.arguments)
    if not any(pretrained_source.config.get(key) for key in ("url", "file", "hf_hub_id")):
        raise ToughenError(
            f"timm has no pretrained weights for {pretrained_source.name}. "
            "Add --no-pretrained, or choose another --model."
        )
    weights_path = _find_local_weights(pretrained_source)
    try:
        return timm.create_model(
            pretrained_source.name,
            pretrained=True,
            pretrained_cfg_overlay={"file": str(weights_path)} if weights_path else None,
            num_classes=class_count,
            **architecture.arguments,
        )
    except Exception as error:  # The hub's client raises many unrelated exception types.
        raise make_unavailable_error(pretrained_source.name.removeprefix("local-dir:"), error) from error


def _probe_feature_dim(network: Any, architecture: Architecture) -> int:
    size = architecture.input_size
    try:
        with torch.no_grad():
            return network.eval()(torch.zeros(1, 3, size, size)).numel()
    except (RuntimeError, AssertionError) as error:
        default_size = network.pretrained_cfg["input_size"][-1]
        raise ToughenError(
            f"{architecture.name} cannot take images of {size} px. Try --size {default_size}."
        ) from error


def _has_known_tag(model: str) -> bool:
    return model in timm.list_models(model, include_tags=True)


def _find_local_weights(source: TimmSource) -> Path | None:
    """Return the first NAME.safetensors or NAME/model.safetensors under TOUGHEN_MODELS, which may be a hub cache."""
    models_directory = os.environ.get("TOUGHEN_MODELS")
    if not models_directory or not timm.is_model(source.name) or ":" in source.name:
        return None
    name = (source.config.get("hf_hub_id") or source.name).rpartition("/")[2]
    for pattern in (f"{name}.safetensors", f"{name}/**/model.safetensors", f"models--*--{name}/**/model.safetensors"):
        if paths := sorted(Path(models_directory).rglob(pattern)):
            return paths[0]
    return None
