"""RFC on a Hugging Face `datasets` image set.

python examples/with_datasets.py DATA_DIRECTORY
"""

import sys

import datasets
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import toughen

dataset = datasets.load_dataset("imagefolder", data_dir=sys.argv[1], split="train")
resize, rfc = v2.Resize((32, 32)), toughen.RFC()


def collate_with_rfc(rows):
    images = torch.stack([resize(toughen.read_image(row["image"])) for row in rows])
    return rfc(images, torch.tensor([row["label"] for row in rows]))


sampler = toughen.PairedBatches(dataset["label"][:], batch_size=64)
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate_with_rfc)
print("images", sum(len(images) for images, _ in loader))
