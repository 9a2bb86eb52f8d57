import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from toughen.models.convolution import layers
from toughen.models.convolution.layers import FastConv2d, FrozenConv3x3


@pytest.fixture
def _no_channel_minimum(monkeypatch):
    monkeypatch.setattr(layers, "MIN_SINGLE_THREAD_CHANNELS", 0)


def compute_outputs_and_gradients(network, images):
    images = images.clone().requires_grad_()
    outputs = network(images)
    gradient = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)).to(outputs.dtype)
    return outputs.detach(), *torch.autograd.grad(outputs, [images, *network.parameters()], gradient)


def assert_matches_conv2d(layer, input_shape, *following_layers):
    padding = layer.kernel_size[0] // 2
    reference = nn.Conv2d(layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, padding)
    reference.load_state_dict(layer.state_dict())
    images = torch.randn(input_shape)
    actual = compute_outputs_and_gradients(nn.Sequential(layer, *following_layers), images)
    expected = compute_outputs_and_gradients(nn.Sequential(reference.double(), *following_layers), images.double())
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).norm() < 5e-4 * expected_tensor.norm()


@pytest.mark.usefixtures("_no_channel_minimum")
@pytest.mark.parametrize("kernel_size", [3, 5, 7])
@pytest.mark.parametrize("input_shape", [(7, 24, 17, 11), (130, 40, 3, 3), (3, 8, 1, 400), (70, 8, 15, 15)])
def test_winograd_matches_conv2d(kernel_size, input_shape):
    assert_matches_conv2d(FastConv2d(input_shape[1], 40, kernel_size), input_shape)


@pytest.mark.usefixtures("_no_channel_minimum")
@pytest.mark.parametrize("input_shape", [(12, 8, 7, 15), (2, 8, 7, 6)], ids=["winograd", "torch"])
def test_omitting_the_edge_that_pooling_drops_matches_conv2d(input_shape):
    assert_matches_conv2d(FastConv2d(8, 8, 3, multiple=2), input_shape, nn.MaxPool2d(2))


@pytest.mark.parametrize("arguments", [(16, 16, 3, 2), (3, 16, 7), (16, 10, 3), (16, 16, 1), (8, 8, 9)])
def test_layers_that_do_not_support_winograd_match_conv2d(arguments):
    assert_matches_conv2d(FastConv2d(*arguments), (4, arguments[0], 17, 17))


@pytest.mark.usefixtures("_no_channel_minimum")
def test_layer_pickles():
    layer, images = FastConv2d(8, 8, 3), torch.randn(4, 8, 16, 16)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(images), layer(images))


@pytest.mark.parametrize(
    ("thread_count", "out_channels", "uses_winograd"),
    [(1, 16, False), (1, 32, True), (2, 64, False), (2, 128, True), (8, 320, False)],
)
def test_winograd_needs_more_channels_with_more_threads(thread_count, out_channels, uses_winograd, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    outputs = FastConv2d(8, out_channels, 3, bias=False)(torch.randn(4, 8, 16, 16))
    assert ("Winograd" in outputs.grad_fn.name()) == uses_winograd


def test_kernels_stay_in_bounds_when_interpreted():
    program = (
        "import runpy, sys; namespace = runpy.run_path(sys.argv[1]);"
        "namespace['layers'].MIN_SINGLE_THREAD_CHANNELS = 0;"
        "namespace['assert_matches_conv2d'](namespace['FastConv2d'](8, 8, 3), (2, 8, 23, 24))"
    )
    subprocess.run([sys.executable, "-c", program, __file__], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)


@pytest.mark.parametrize("shape", [(7, 8, 35, 35), (6, 16, 3, 9), (70, 24, 1, 1), (9, 8, 16, 17)])
def test_frozen_convolution_matches_conv2d(shape):
    layer, images = FrozenConv3x3(shape[1], 16).requires_grad_(False), torch.randn(shape)
    expected = nn.functional.conv2d(images, layer.weight, layer.bias, padding=1)
    torch.testing.assert_close(layer(images), expected, atol=1e-4, rtol=0)
    assert "_filters" in vars(layer)
    assert layer(images.requires_grad_()).requires_grad
