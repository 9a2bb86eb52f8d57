"""The style statistics of a transformer come from its tokens, not from its attention tensors."""

import pytest
import torch
from small_transformers import IMAGE_SIZE, build_swin, build_vit

from toughen.models.legacy_classifier import _ShapeOnlyMapReader
from toughen.ood.activations import capture_activations, compute_style_statistics, iter_activations


@pytest.mark.parametrize("fused_attention", [True, False])
@pytest.mark.parametrize("build_model", [build_vit, build_swin])
def test_style_statistics_match_the_spatial_token_map(build_model, fused_attention):
    model, images = build_model(), torch.rand(3, 3, IMAGE_SIZE, IMAGE_SIZE)
    for layer in model.modules():
        layer.fused_attn = fused_attention
    with torch.no_grad():
        token_map = model.forward_intermediates(images, [1], norm=build_model is build_vit, intermediates_only=True)[0]
    assert token_map.shape[2:] == (8, 8)
    (activations,) = iter_activations(model, [images])
    assert torch.allclose(activations.style, compute_style_statistics(token_map), atol=1e-5)


def test_format_1_reader_selects_the_tensor_that_its_references_were_fitted_to():
    model, images, keys = build_vit(), torch.rand(3, 3, 2 * IMAGE_SIZE, 2 * IMAGE_SIZE), []
    model.blocks[-1].attn.fused_attn = True
    model.blocks[-1].attn.k_norm.register_forward_hook(lambda _layer, _inputs, output: keys.append(output))
    with torch.no_grad():
        activations = capture_activations(model, lambda batch: model(batch[..., ::2, ::2]), images, _ShapeOnlyMapReader)
    assert torch.equal(activations.style, compute_style_statistics(keys[0]))
