"""Hard example mining: sampling the real images and the scenes on which a model's loss is highest."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.data import Sampler

from toughen.core.errors import ToughenError, require_range
from toughen.render.scene import Light, Scene
from toughen.render.scene_ranges import SceneRanges
from toughen.runtime import seeds

Losses = Tensor | Sequence[float]

# Candidates drawn per sampled image. This also bounds how much more often mining samples any image.
CANDIDATES_PER_IMAGE = 2
MIN_SAMPLING_WEIGHT = 0.03
# Decay of the exponential moving average of an image's difficulty.
DIFFICULTY_DECAY = 0.5
SAMPLER_CHUNK_SIZE = 64
# An image is a label issue after this many consecutive losses above the chance loss.
LABEL_ISSUE_MIN_FAILURES = 3

# A reported scene's weight in the regression decays by a factor of e over this many later scenes.
SCENE_DECAY_COUNT = 2000
SCENE_RIDGE = 3.0
# A scene whose predicted difficulty reaches this value is considered unrecognizable.
MAX_SCENE_DIFFICULTY = 0.8


class ImageMiner(Sampler[int]):
    """A DataLoader `sampler` that favors the images with the highest recent loss.

    Call `report` with the losses of each batch. An image whose loss stays above `chance_loss` while most are far
    below it is probably mislabeled, and is sampled as rarely as the easiest image.

    Args:
        count: Number of images in the data set.
        chance_loss: Loss of a model that predicts at random. For cross-entropy, `math.log(class_count)`.

    Attributes:
        state: The tensors to save with a checkpoint.

    Raises:
        ToughenError: If `count` or `chance_loss` is not positive.
    """

    def __init__(self, count: int, chance_loss: float) -> None:
        require_range("count", count, 1, 10**10)
        _validate_chance_loss(chance_loss)
        self.chance_loss = chance_loss
        # "strikes" counts each image's consecutive losses above `chance_loss`.
        self.state = {"difficulty": torch.ones(count), "strikes": torch.zeros(count, dtype=torch.int32)}

    def __len__(self) -> int:
        return len(self.state["difficulty"])

    def __iter__(self) -> Iterator[int]:
        permutations = torch.cat([torch.randperm(len(self)) for _ in range(CANDIDATES_PER_IMAGE)])
        for candidates in permutations.split(CANDIDATES_PER_IMAGE * SAMPLER_CHUNK_SIZE):
            yield from self.select_indices(candidates).tolist()

    def select_indices(self, candidates: Tensor) -> Tensor:
        """Sample half of `candidates` without replacement, weighted by difficulty.

        Args:
            candidates: Image indices (N,).

        Returns:
            The selected image indices (N // 2,).
        """
        difficulty = self.state["difficulty"][candidates]
        # Ranks make the weights independent of the loss function and of the stage of training.
        ranks = torch.searchsorted(difficulty.sort().values, difficulty, right=True) / len(candidates)
        is_outlier = difficulty > max(1, 2 * float(difficulty.median()))
        weights = ranks.pow(3).masked_fill(is_outlier, 0) + MIN_SAMPLING_WEIGHT
        return candidates[weights.multinomial(len(candidates) // CANDIDATES_PER_IMAGE)]

    def report(self, indices: Tensor | Sequence[int], losses: Losses) -> None:
        """Update the difficulty of the images in a batch.

        Args:
            indices: Image indices (B,).
            losses: The unreduced loss of each image (B,), on any device.

        Raises:
            ToughenError: If `losses` does not have one value per index.
        """
        image_indices = torch.as_tensor(indices, dtype=torch.long).cpu()
        difficulty = _normalize_losses(losses, len(image_indices), self.chance_loss).float()
        # Duplicate indices are averaged, so that the result does not depend on the order of writes.
        image_indices, inverse = image_indices.unique(return_inverse=True)
        difficulty = torch.zeros(len(image_indices)).scatter_reduce(0, inverse, difficulty, "mean", include_self=False)
        moving_averages, failure_counts = self.state["difficulty"], self.state["strikes"]
        moving_averages[image_indices] = difficulty.lerp(moving_averages[image_indices], DIFFICULTY_DECAY)
        failure_counts[image_indices] = torch.where(difficulty > 1, failure_counts[image_indices] + 1, 0)

    def suspects(self) -> list[int]:
        """Find the images that are probably mislabeled.

        Returns:
            Indices of the images whose last three losses exceeded `chance_loss`. The list is empty while the median
            loss is above half of `chance_loss`.
        """
        if self.state["difficulty"].median() > 0.5:
            return []
        return (self.state["strikes"] >= LABEL_ISSUE_MIN_FAILURES).nonzero()[:, 0].tolist()


class SceneMiner:
    """A scene sampler that draws several candidates and keeps the one with the highest predicted loss.

    The predictor is a ridge regression on the scene's parameters, fitted to the recent losses passed to `report`.

    Args:
        chance_loss: Loss of a model that predicts at random. For cross-entropy, `math.log(class_count)`.
        share: Fraction of scenes that are mined, from 0 to 1. The rest stay random, so that both the model and
            the regression keep seeing the whole distribution.
        candidates: Number of candidates drawn for each mined scene.

    Attributes:
        state: The tensors to save with a checkpoint.

    Raises:
        ToughenError: If `chance_loss` is not positive and finite.
    """

    def __init__(self, chance_loss: float, share: float = 0.6, candidates: int = 4) -> None:
        _validate_chance_loss(chance_loss)
        self.chance_loss = chance_loss
        self.share = share
        self.candidates = candidates
        feature_count = len(_extract_scene_features(Scene()))
        shapes = {"gram": (feature_count, feature_count), "moments": (feature_count,), "weights": (feature_count,)}
        self.state = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}

    def sample(self, ranges: SceneRanges, count: int) -> list[Scene]:
        """Draw scenes with torch's global random generator.

        Args:
            ranges: The distribution of the candidates.
            count: Number of scenes.

        Returns:
            `count` scenes, all within `ranges`.
        """
        scenes = []
        for is_mined in (torch.rand(count) < self.share).tolist():
            candidate_count = self.candidates if is_mined else 1
            scenes.append(self._select_hardest(ranges.sample(candidate_count, seeds.draw_seed())))
        return scenes

    def predict_difficulty(self, scenes: Sequence[Scene]) -> Tensor:
        """Predict the model's loss in each scene.

        Args:
            scenes: N scenes.

        Returns:
            float64 (N,), as fractions of `chance_loss`.
        """
        return _build_design_matrix(scenes) @ self.state["weights"]

    def report(self, scenes: Sequence[Scene], losses: Losses) -> None:
        """Update the regression with the losses of a batch of renders.

        Args:
            scenes: The scene of each of the B renders.
            losses: The unreduced loss of each render (B,), on any device.

        Raises:
            ToughenError: If `losses` does not have one value per scene.
        """
        difficulty = _normalize_losses(losses, len(scenes), self.chance_loss)
        if len(scenes) == 0:
            return
        features = _build_design_matrix(scenes)
        decay = math.exp(-len(scenes) / SCENE_DECAY_COUNT)
        gram = self.state["gram"].addmm_(features.T, features, beta=decay)
        moments = self.state["moments"].addmv_(features.T, difficulty, beta=decay)
        self.state["weights"].copy_(torch.linalg.solve(gram + SCENE_RIDGE * torch.eye(len(gram)), moments))

    def _select_hardest(self, scenes: list[Scene]) -> Scene:
        """Return the hardest recognizable scene, or the easiest scene if none is recognizable."""
        if len(scenes) == 1:
            return scenes[0]
        difficulty = self.predict_difficulty(scenes)
        return scenes[int(difficulty.where(difficulty < MAX_SCENE_DIFFICULTY, -difficulty).argmax())]


def _validate_chance_loss(chance_loss: float) -> None:
    if not 0 < chance_loss < math.inf:
        raise ToughenError(
            f"Expected chance_loss above 0, got {chance_loss}. Pass the loss of a model that predicts at random: "
            "for cross-entropy, math.log(number of classes)."
        )


def _normalize_losses(losses: Losses, expected_count: int, chance_loss: float) -> Tensor:
    """Convert `losses` to difficulties from 0 to 3, where 1 corresponds to `chance_loss`."""
    values = torch.as_tensor(losses).detach().cpu().double()
    if values.shape != (expected_count,):
        raise ToughenError(
            f"Expected {expected_count} losses, one per example, got shape {tuple(values.shape)}. "
            'Compute the loss with reduction="none".'
        )
    return (values / chance_loss).nan_to_num(nan=1).clamp(0, 3)


def _build_design_matrix(scenes: Sequence[Scene]) -> Tensor:
    return torch.tensor([_extract_scene_features(scene) for scene in scenes], dtype=torch.float64)


def _extract_scene_features(scene: Scene) -> list[float]:
    """Return the regressors of `scene`, each of magnitude about 1 or less. Checkpoints depend on their order."""
    features: list[float] = [1]
    for angle in (math.radians(scene.yaw), math.radians(scene.pitch)):
        features += [math.sin(angle), math.cos(angle), math.sin(2 * angle), math.cos(2 * angle)]

    x, y, z = (scene.lights[0] if scene.lights else Light()).position
    light_distance = math.hypot(x, y, z) or 1
    obliqueness = 1 + z / light_distance
    shadow_depth = max(0, 1 - scene.ambient)
    features += [abs(x) / light_distance, y / light_distance, obliqueness, shadow_depth, obliqueness * shadow_depth]
    features.append(len(scene.lights) > 1)

    exposure, gamma_offset = scene.exposure / 2, scene.gamma - 1
    features += [exposure, exposure**2, gamma_offset, exposure * gamma_offset, obliqueness * gamma_offset]

    cuboid = scene.cuboid
    features.append(4 * cuboid.size[0] * cuboid.size[1] * (1 - cuboid.transparency) if cuboid else 0)
    features += [accessory is not None for accessory in (scene.glasses, scene.sunglasses, scene.mask, scene.cap)]

    features += [scene.flash, scene.shine, scene.makeup, scene.age, scene.smile, scene.open_mouth, scene.closed_eyes]
    features += [scene.surroundings, scene.blend, scene.zoom - 1, abs(scene.tint[0] - scene.tint[2])]
    features += [scene.contrast - 1, scene.saturation - 1, 100 * scene.blur, 1 - scene.resolution, 40 * scene.noise]
    features.append(1 - scene.jpeg / 100)
    return features
