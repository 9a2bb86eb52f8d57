"""Any of toughen's synthesis in a plain PyTorch loop, with a model that expects normalized input.

python examples/synth_dataset.py DATA_DIRECTORY [AUGMENT]

AUGMENT is what `toughen train --augment` takes, such as faces, cutouts or rfc+apr.
"""

import sys

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import toughen

EPOCH_COUNT, IMAGE_SIZE = 15, 32

if __name__ == "__main__":
    torch.manual_seed(0)
    dataset = toughen.SynthDataset(
        sys.argv[1], augment=sys.argv[2] if len(sys.argv) > 2 else "rfc+apr", size=IMAGE_SIZE
    )
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=2, persistent_workers=True)
    normalize = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    model = timm.create_model("resnet10t", num_classes=len(dataset.classes))
    optimizer = torch.optim.AdamW(model.parameters())

    for epoch in range(EPOCH_COUNT):
        dataset.set_progress(epoch / EPOCH_COUNT)
        for images, targets in loader:
            torch.nn.functional.cross_entropy(model(normalize(images / 255)), targets).backward()
            optimizer.step()
            optimizer.zero_grad()

    metrics = toughen.evaluate(model, sys.argv[1], size=IMAGE_SIZE, classes=dataset.classes, transform=normalize)
    print("accuracy", metrics["accuracy"])
