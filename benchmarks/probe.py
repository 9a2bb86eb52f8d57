"""The baseline: a linear probe from timm and scikit-learn, as a user would write it."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torchvision.transforms.v2.functional import normalize, pil_to_tensor

MODEL = "vit_small_patch14_dinov2.lvd142m"
SIZE = 224
BATCH_SIZE = 8


class Probe:
    """Logistic regression on DINOv2-S's class token, with the distance to the nearest training image as its score."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self._network = timm.create_model(MODEL, pretrained=True, img_size=SIZE).to(dtype).eval()
        self._dtype = dtype
        self._features_by_path: dict[Path, np.ndarray] = {}

    def fit(self, paths: Sequence[Path], labels: Sequence[str]) -> Probe:
        self._training_features = self._extract_features(paths)
        self._head = LogisticRegression(alpha=0.01, max_iter=1000).fit(self._training_features, labels)
        return self

    def predict(self, paths: Sequence[Path], use_cache: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and OOD scores of `paths`. Without `use_cache`, every file is embedded again."""
        if not use_cache:
            self._features_by_path.clear()
        features = self._extract_features(paths)
        max_similarities = (features @ self._training_features.T).max(axis=1)
        return self._head.predict(features), np.sqrt((2 - 2 * max_similarities).clip(0))

    @torch.inference_mode()
    def embed(self, images: torch.Tensor) -> torch.Tensor:
        config = self._network.pretrained_cfg
        tokens = self._network(normalize(images, config["mean"], config["std"]).to(self._dtype))
        return torch.nn.functional.normalize(tokens.float())

    def _extract_features(self, paths: Sequence[Path]) -> np.ndarray:
        resolved_paths = [path.resolve() for path in paths]
        uncached_paths = [path for path in resolved_paths if path not in self._features_by_path]
        for batch_paths in itertools.batched(uncached_paths, BATCH_SIZE, strict=False):
            images = [
                Image.open(path).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC) for path in batch_paths
            ]
            batch = torch.stack([pil_to_tensor(image) for image in images]) / 255
            self._features_by_path.update(zip(batch_paths, self.embed(batch).numpy(), strict=True))
        return np.stack([self._features_by_path[path] for path in resolved_paths])
