"""Small untrained transformers from timm."""

import timm

IMAGE_SIZE = 64


def build_vit(**options):
    """Build a ViT whose head width equals its patch count, so that its queries have the shape of a feature map."""
    return timm.models.VisionTransformer(
        IMAGE_SIZE, 8, num_classes=2, embed_dim=128, depth=2, num_heads=2, **options
    ).eval()


def build_swin():
    return timm.models.SwinTransformer(
        IMAGE_SIZE, 4, num_classes=2, embed_dim=24, depths=(1, 1, 1), num_heads=(1, 2, 4), window_size=4
    ).eval()
