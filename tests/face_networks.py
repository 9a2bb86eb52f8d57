"""Exports dlib's face network in the conventions of other face networks."""

import io
import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional

from toughen.models.backbones.dlib_resnet import FaceResNet


class FivePointNetwork(nn.Module):
    """Takes the five-point crop of 112 px, and returns 512 values with another scale and offset than dlib's."""

    def __init__(self, black=-1, white=1, is_bgr=False, is_channels_last=False):
        super().__init__()
        self.network = FaceResNet.from_pretrained()
        self.black, self.white, self.is_bgr, self.is_channels_last = black, white, is_bgr, is_channels_last
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("projection", 20 * torch.linalg.qr(torch.randn(512, 128, generator=generator)).Q.T)

    def forward(self, faces):
        faces = faces.permute(0, 3, 1, 2) if self.is_channels_last else faces
        faces = 255 * (faces[:, [2, 1, 0]] if self.is_bgr else faces).sub(self.black) / (self.white - self.black)
        # dlib's crop is this square of the five-point crop.
        faces = functional.pad(faces, (0, 0, 0, 10), mode="replicate")[:, :, 22:122, 6:106]
        return self.network(functional.interpolate(faces, 150, mode="bilinear")) @ self.projection


def export_network(network, path, shape=(1, 3, 112, 112), has_dynamic_batch=True, opset=11, **metadata):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (torch.zeros(shape),),
            buffer,
            input_names=["data"],
            dynamic_axes={"data": {0: "batch"}} if has_dynamic_batch else None,
            keep_initializers_as_inputs=not has_dynamic_batch,
            opset_version=opset,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path
