"""RFC and APR in a plain PyTorch loop, then toughen's metrics for the model.

python examples/plain_loop.py DATA_DIRECTORY
"""

import sys

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import toughen

torch.manual_seed(0)
dataset = ImageFolder(sys.argv[1], v2.Resize((32, 32)), loader=toughen.read_image)
loader = DataLoader(dataset, batch_size=32, shuffle=True)
augment = v2.Compose([toughen.RFC(), toughen.APR()])
model = timm.create_model("resnet10t", num_classes=len(dataset.classes))
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(15):
    for images, labels in loader:
        images, labels = augment(images, labels)
        torch.nn.functional.cross_entropy(model(images / 255), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

print("training accuracy", toughen.evaluate(model, loader)["accuracy"])
