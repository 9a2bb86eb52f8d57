"""Code that DataLoader workers run. It has its own module so that spawned processes can import it."""

from torch.utils.data import default_collate

import toughen


def collate_with_rfc(samples):
    return toughen.RFC(p=1)(default_collate(samples))[0]


class PortraitDataset:
    """Each item is a batch of seeded renders, and a batch of random renders after RFC and APR."""

    def __init__(self, image_path):
        self.image_path = image_path
        self.face = toughen.Face.from_photo(image_path, size=32)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        refitted_face = toughen.Face.from_photo(self.image_path, size=32)
        seeded_renders = refitted_face.render(toughen.SceneRanges().sample(4, seed=0), 32)
        random_renders = self.face.render(toughen.SceneRanges().sample(4), 32)
        return seeded_renders, toughen.APR(p=1)(*toughen.RFC(p=1)(random_renders, [0] * 4))[0]
