"""RFC in a DataLoader's workers, with batches of same-class pairs.

python examples/collate.py DATA_DIRECTORY
"""

import sys

from torch.utils.data import DataLoader, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import toughen

rfc = toughen.RFC()


def collate_with_rfc(samples):
    return rfc(*default_collate(samples))


if __name__ == "__main__":
    dataset = ImageFolder(sys.argv[1], v2.Resize((32, 32)), loader=toughen.read_image)
    sampler = toughen.PairedBatches(dataset.targets, batch_size=64)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate_with_rfc, num_workers=2)
    print("images", sum(len(images) for images, _ in loader))
