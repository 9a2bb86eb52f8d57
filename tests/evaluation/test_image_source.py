import shutil

import torch
from samples import write_classes

import toughen
from toughen.datasets.image_set import ImageSet
from toughen.datasets.scanning import Sample
from toughen.evaluation.image_source import PooledImages
from toughen.runtime.image_tensors import Preprocessing


def test_pooled_images_preserve_order_and_the_paths_of_duplicates(tmp_path):
    paths = sorted(map(str, write_classes(tmp_path, 2).rglob("*.png")))
    paths.append(shutil.copy(paths[0], str(tmp_path / "copy.png")))
    image_sets = [
        ImageSet.read([Sample(path, "a") for path in subset], Preprocessing(16), "Reading")
        for subset in (paths[:3], paths[3:])
    ]
    digests = torch.cat([torch.from_numpy(images.entries["digest"].view("int64").copy()) for images in image_sets])
    pooled = PooledImages.from_digests(image_sets, digests[[4, 0, 6]], torch.zeros(3).long())
    assert [pooled.get_path(index) for index in range(3)] == [paths[4], paths[0], paths[6]]
    assert torch.equal(pooled.load_batch(torch.tensor([0]))[0], toughen.read_image(paths[4]))
    assert PooledImages.from_digests(image_sets[:1], digests[[4]], torch.zeros(1).long()) is None
