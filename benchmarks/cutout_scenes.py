"""`Cutout.render` compared with an equivalent albumentations pipeline, on one core.

    python benchmarks/cutout_scenes.py [--save]

Both composite one object in perspective onto a background crop, light it, and apply camera effects with the same
probabilities.
"""

import os
from dataclasses import replace

import numpy as np
import skimage.data
import torch
from PIL import Image
from timing import measure_min_seconds, publish_results

import toughen
from toughen.core.memory import disable_heap_trimming
from toughen.render.scene_ranges import OFF

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
import albumentations as alb
import cv2

SCENE_COUNT = 300
SIZES = 224, 120, 48


def build_albumentations_workload(template: Image.Image, background: Image.Image, size: int):
    foreground, background_pixels = np.asarray(template.resize((size, size))), np.asarray(background)
    crop = alb.RandomResizedCrop((size, size), scale=(0.16, 1))
    warp = alb.Compose([alb.Perspective(p=1), alb.Affine((0.6, 1.1), (-0.12, 0.12), rotate=(-35, 35), p=1)])
    apply_effects = alb.Compose(
        [
            alb.Illumination(p=1),
            alb.RandomShadow(p=0.5),
            alb.ColorJitter(p=0.9),
            alb.MotionBlur(p=0.1),
            alb.GaussianBlur(p=0.15),
            alb.Downscale((0.3, 0.9), p=0.15),
            alb.GaussNoise(p=0.15),
            alb.ImageCompression(quality_range=(40, 90), p=0.1),
        ]
    )

    def render_scene() -> np.ndarray:
        warped = warp(image=foreground)["image"]
        alpha = warped[..., 3] / np.float32(255)
        composite = cv2.blendLinear(
            cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB), crop(image=background_pixels)["image"], alpha, 1 - alpha
        )
        return apply_effects(image=composite)["image"]

    def render_scenes() -> list[np.ndarray]:
        # Every call draws the same effects, so that the shortest call is not merely the luckiest.
        for transform in (crop, warp, apply_effects):
            transform.set_random_seed(0)
        return [render_scene() for _ in range(SCENE_COUNT)]

    return render_scenes


def benchmark_size(size: int) -> dict:
    template, background = Image.new("RGBA", (256, 256)), Image.fromarray(skimage.data.coffee())
    template.paste(Image.fromarray(skimage.data.chelsea()).resize((150, 240)), (53, 8))
    cutout = toughen.Cutout.from_picture(template, shape="boxy")
    ranges = replace(cutout.ranges(), placement=toughen.PlacementRanges(0, 0, 0), surroundings=OFF, cuboid=0.0)
    seconds = measure_min_seconds(
        {
            "toughen": lambda: cutout.render(ranges.sample(SCENE_COUNT, 0), size, background),
            "albumentations": build_albumentations_workload(template, background, size),
        },
        rounds=1,
    )
    return {
        "size": size,
        "images_per_second": {name: round(SCENE_COUNT / duration) for name, duration in seconds.items()},
        "ratio": round(seconds["albumentations"] / seconds["toughen"], 2),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    disable_heap_trimming()
    publish_results("cutout-scenes", {"cases": [benchmark_size(size) for size in SIZES]})
