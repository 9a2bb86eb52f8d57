import math
import shutil

import pytest
import torch
from samples import FAST_OPTIONS, read_results
from torch.utils.data import DataLoader

import toughen
from toughen import ImageMiner, SceneMiner, SceneRanges, ToughenError
from toughen.training.network_training import NEVER_LEARNED


def measure_sampling_rates(miner, losses, epoch_count=30):
    """Return how often `miner` samples each image per epoch when the losses are constant."""
    counts = torch.zeros(len(losses))
    for _ in range(epoch_count):
        for indices in DataLoader(range(len(losses)), batch_size=50, sampler=miner):
            miner.report(indices, losses[indices])
            counts += indices.bincount(minlength=len(losses))
    return counts / epoch_count


def sample_mined_yaws(compute_loss):
    miner = SceneMiner(chance_loss=1)
    ranges = SceneRanges.none(yaw=(-60, 60))
    for _ in range(12):
        scenes = miner.sample(ranges, 50)
        miner.report(scenes, [compute_loss(scene.yaw) for scene in scenes])
    return torch.tensor([scene.yaw for scene in miner.sample(ranges, 500)])


def test_image_miner_oversamples_hard_images_but_not_outliers():
    losses = torch.cat([torch.rand(160) / 10, torch.full((30,), 1.5), torch.full((10,), 6.0)])
    miner = ImageMiner(200, chance_loss=math.log(10))
    rates = measure_sampling_rates(miner, losses)
    assert rates.sum() == 200
    assert rates[160:190].mean() > 1.6
    assert rates[:160].min() > 0
    assert rates[190:].mean() < 0.5
    assert miner.suspects() == list(range(190, 200))


def test_image_miner_is_invariant_to_the_loss_scale():
    losses = torch.rand(100)
    rates = []
    for scale in (1, 64):
        torch.manual_seed(1)
        rates.append(measure_sampling_rates(ImageMiner(100, 2 * scale), losses * scale, epoch_count=3))
    assert torch.equal(*rates)


def test_scene_miner_oversamples_yaws_with_high_loss():
    yaws = sample_mined_yaws(lambda yaw: max(0, yaw) / 100)
    assert (yaws > 30).float().mean() > 0.45
    assert (yaws < -30).float().mean() > 0.05


def test_scene_miner_avoids_unrecognizable_scenes():
    yaws = sample_mined_yaws(lambda yaw: abs(yaw) / 40).abs()
    assert (yaws > 45).float().mean() < 0.15


@pytest.mark.parametrize(
    ("invalid_call", "expected_fix"),
    [
        (lambda: ImageMiner(5, 1).report([0, 1], torch.tensor(0.3)), 'reduction="none"'),
        (lambda: SceneMiner(0), "math.log"),
    ],
)
def test_invalid_arguments_raise_errors_that_name_the_fix(invalid_call, expected_fix):
    with pytest.raises(ToughenError, match=expected_fix):
        invalid_call()


def test_training_with_mining_reports_a_mislabeled_image(data, tmp_path):
    data_directory = shutil.copytree(data / "val", tmp_path / "images")
    mislabeled_path = data_directory / "blue" / "wrong.png"
    shutil.copy(data_directory / "red" / "000.png", mislabeled_path)
    options = FAST_OPTIONS | {"steps": 150, "mine": True, "holdout": 0}
    classifier = toughen.train(data_directory, tmp_path / "run", "standard", **options)
    file_warnings = read_results(tmp_path / "run")["remarks"]
    assert [warning["path"] for warning in file_warnings if NEVER_LEARNED in warning["text"]] == [str(mislabeled_path)]
    assert classifier.predict(mislabeled_path)[0]["label"] == "red"
