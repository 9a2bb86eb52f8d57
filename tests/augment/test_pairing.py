from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st

from toughen import PairedBatches
from toughen.augment.pairing import ClassIndex, sample_class_pairs

label_lists = st.lists(st.integers(0, 6), min_size=1, max_size=30)


@given(label_lists)
def test_each_non_singleton_is_mixed_once_and_never_with_itself(labels):
    mixed_indices = []
    for target, source, is_mutual in sample_class_pairs(labels, p=1).tolist():
        assert target != source
        assert labels[target] == labels[source]
        mixed_indices += [target, source] if is_mutual else [target]
    assert sorted(mixed_indices) == [index for index, label in enumerate(labels) if labels.count(label) > 1]


@given(label_lists)
def test_mix_sources_cover_the_entire_class(labels):
    indices = torch.arange(len(labels)).repeat(400)
    sources = ClassIndex(torch.tensor(labels)).sample_mix_sources(indices)
    all_indices = range(len(labels))
    singletons = {(i, i) for i in all_indices if labels.count(labels[i]) == 1}
    same_class_pairs = {(i, j) for i in all_indices for j in all_indices if i != j and labels[i] == labels[j]}
    assert set(zip(indices.tolist(), sources.tolist(), strict=True)) == singletons | same_class_pairs


def test_paired_batches_pair_every_image_with_100_classes():
    labels = torch.arange(730) % 100
    sampler = PairedBatches(labels, batch_size=64)
    first_epoch, second_epoch = list(sampler), list(sampler)
    assert len(first_epoch) == len(sampler)
    assert first_epoch != second_epoch
    assert {index for batch in first_epoch for index in batch} == set(range(730))
    assert all(min(Counter(labels[batch].tolist()).values()) >= 2 for batch in first_epoch)
