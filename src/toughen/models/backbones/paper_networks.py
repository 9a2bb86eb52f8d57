"""The networks of the two papers that toughen implements, without their last layer."""

import math
from collections import OrderedDict

from torch import nn

from toughen.models.backbones.backbone import Architecture, Backbone, ScratchBackbone
from toughen.models.convolution.layers import FastConv2d

# (channels, stride, pool stride) of each layer. These are our choices: Ohnishi and Zen give only the kernel sizes.
_CNN_LAYERS = ((32, 3, 2), (48, 1, 2), (96, 1, 3))


def build_paper_resnet18(architecture: Architecture, stem_channels: int) -> Backbone:
    """Build ResNet-18 as it is used at 32 px, with a 3×3 stem and no early pooling.

    Args:
        architecture: Gives the input size.
        stem_channels: The channel count of the first stage. Each later stage doubles it.

    Returns:
        A randomly initialized backbone with 8 × `stem_channels` features.
    """
    stem = nn.Conv2d(3, stem_channels, 3, padding=1, bias=False)
    stages = OrderedDict(conv1=stem, bn1=nn.BatchNorm2d(stem_channels), relu=nn.ReLU(inplace=True))
    for stage_index in range(4):
        out_channels = stem_channels * 2**stage_index
        stages[f"layer{stage_index + 1}"] = nn.Sequential(
            _build_residual_block(max(stem_channels, out_channels // 2), out_channels),
            _build_residual_block(out_channels, out_channels),
        )
    network = nn.Sequential(stages | OrderedDict(avgpool=nn.AdaptiveAvgPool2d(1), fc=nn.Flatten()))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return ScratchBackbone(architecture, network, 8 * stem_channels)


def build_paper_cnn(architecture: Architecture) -> Backbone:
    """Build three pairs of 7×7 convolution and 3×3 max pooling, with ReLU.

    Args:
        architecture: Gives the input size, on which the feature count depends.

    Returns:
        A randomly initialized backbone whose features are the flattened last map.
    """
    layers: list[nn.Module] = []
    in_channels, map_size = 3, architecture.input_size
    for out_channels, stride, pool_stride in _CNN_LAYERS:
        convolution = FastConv2d(in_channels, out_channels, 7, stride)
        layers += [convolution, nn.MaxPool2d(3, pool_stride, padding=1), nn.ReLU(inplace=True)]
        in_channels = out_channels
        map_size = math.ceil(map_size / (stride * pool_stride))
    return ScratchBackbone(architecture, nn.Sequential(*layers, nn.Flatten()), in_channels * map_size**2)


def _build_residual_block(in_channels: int, out_channels: int) -> nn.Module:
    # torchvision is slow to import, and the registry imports this module for every run.
    from torchvision.models.resnet import BasicBlock

    stride = out_channels // in_channels
    shortcut = nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels))
    block = BasicBlock(in_channels, out_channels, stride, shortcut if stride > 1 else None)
    block.conv1 = FastConv2d(in_channels, out_channels, 3, stride, bias=False)
    block.conv2 = FastConv2d(out_channels, out_channels, 3, bias=False)
    return block
