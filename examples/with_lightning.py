"""RFC inside a LightningModule, where it runs on the module's device.

python examples/with_lightning.py DATA_DIRECTORY
"""

import sys

import lightning
import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import toughen


class Classifier(lightning.LightningModule):
    def __init__(self, class_count):
        super().__init__()
        self.network = timm.create_model("resnet10t", num_classes=class_count)
        self.augment = toughen.RFC()

    def training_step(self, batch):
        images, labels = self.augment(*batch)
        return torch.nn.functional.cross_entropy(self.network(images / 255), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    lightning.seed_everything(0)
    dataset = ImageFolder(sys.argv[1], v2.Resize((32, 32)), loader=toughen.read_image)
    loader, model = DataLoader(dataset, batch_size=32, shuffle=True), Classifier(len(dataset.classes))
    lightning.Trainer(max_epochs=15, barebones=True).fit(model, loader)
    print("training accuracy", toughen.evaluate(model.network, loader)["accuracy"])
