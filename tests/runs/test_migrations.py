import numpy as np

from toughen.runs.migrations import has_format_1_weights, migrate_classifier, read_format_1_digests

DESCRIPTION = {"classes": ["a", "b"], "preprocessing": {"size": 32}}


def test_format_1_network_is_split_into_backbone_and_head():
    weights = {"mean": 1, "network.conv1.weight": 2, "network.fc.weight": 3}
    description, migrated = migrate_classifier(DESCRIPTION, weights, {"model": "paper-resnet18"})
    assert migrated == {"backbone.mean": 1, "backbone.network.conv1.weight": 2, "head.weight": 3}
    assert description == DESCRIPTION | {"backbones": [{"name": "paper-resnet18", "input_size": 32}]}
    assert migrate_classifier(description, migrated, {}) == (description, migrated)


def test_format_1_timm_network_is_unchanged():
    weights = {"mean": 1, "network.fc.weight": 2}
    assert migrate_classifier(DESCRIPTION, weights, {"model": "resnet18"}) == (DESCRIPTION, weights)
    assert has_format_1_weights(weights)


def test_format_1_digests_are_little_endian_and_optional(tmp_path):
    assert len(read_format_1_digests(tmp_path)) == 0
    np.array([1, 2**63], "<u8").tofile(tmp_path / "training-digests.bin")
    assert read_format_1_digests(tmp_path).tolist() == [1, 2**63]
