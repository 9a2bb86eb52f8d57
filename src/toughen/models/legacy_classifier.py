"""The classifier for a timm network of format 1, which `runs.migrations` cannot split into a backbone and a head."""

from torch import Tensor, nn

from toughen.models.backbones.backbone import Architecture, Backbone
from toughen.models.classifier import Classifier
from toughen.ood.activations import Activations, FeatureMapReader, capture_activations
from toughen.runtime.image_tensors import Preprocessing


class _ShapeOnlyMapReader(FeatureMapReader):
    """Accepts every output with the shape of a feature map, as format 1 did, including a transformer's attention."""

    def __call__(self, layer: nn.Module, output: Tensor) -> Tensor | None:
        return output if not isinstance(layer, nn.Conv2d) and self.has_feature_map_shape(output) else None


class _HookedClassifier(Classifier):
    """Captures activations with forward hooks, because the run's reference statistics were fitted to those."""

    def compute_activations(self, images: Tensor) -> Activations:
        return capture_activations(self, self, images, _ShapeOnlyMapReader)

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.extract_features(self.validate_images(images)) / self.temperature


def build_legacy_classifier(
    weights: dict[str, Tensor], model: str, classes: list[str], preprocessing: Preprocessing
) -> Classifier:
    """Build a classifier whose backbone is a whole timm network, and whose head is the identity.

    Args:
        weights: The tensors of the run's weights file.
        model: The network's name in timm.
        classes: The class names in the order of the logits.
        preprocessing: The run's preprocessing.

    Returns:
        The classifier with `weights` loaded.

    Raises:
        ToughenError: If timm does not know `model`.
        RuntimeError: If `weights` do not match the network.
    """
    from toughen.models.backbones.timm_networks import create_timm_network, resolve_timm_source

    arguments = {"img_size": preprocessing.size} if resolve_timm_source(model).fixed_size else {}
    architecture = Architecture(model, preprocessing.size, arguments=arguments)
    backbone = Backbone(architecture, create_timm_network(architecture, class_count=len(classes)), len(classes))
    backbone.load_state_dict(weights)
    return _HookedClassifier(backbone, nn.Identity(), classes, preprocessing)
