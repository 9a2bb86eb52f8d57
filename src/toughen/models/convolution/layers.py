"""Convolution layers that use Winograd's algorithm where that is faster."""

import functools

import torch
from torch import Tensor, nn

# With fewer output pixels in a batch, transforming the weights costs more than it saves.
MIN_PIXELS_PER_BATCH = 1024
# The transforms are serial and linear in the channel count, while the products are parallel and quadratic in it. So
# the minimum output channel count is this times the square of the thread count.
MIN_SINGLE_THREAD_CHANNELS = 32
WINOGRAD_KERNEL_SIZES = (3, 5, 7)
# The transforms process this many channels at a time.
CHANNEL_MULTIPLE = 8
# Outside these limits, a `FrozenConv3x3` is faster with torch's direct convolution, which is entirely parallel.
MIN_FROZEN_BATCH_SIZE, MAX_FROZEN_THREAD_COUNT = 6, 4


class FastConv2d(nn.Conv2d):
    """A dense convolution, padded by half its kernel, with the parameters and results of `nn.Conv2d`.

    On other devices than the CPU, and during tracing or compilation, it runs `nn.Conv2d`'s implementation.

    Args:
        in_channels: The input channel count.
        out_channels: The output channel count.
        kernel_size: The side of the square kernel.
        stride: The stride along both axes.
        bias: Whether the layer has a bias.
        multiple: The output may omit the rows and columns after the last multiple of this. Pass the size of the pooling
            layer that follows, which would drop them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        bias: bool = True,
        multiple: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=bias)
        self.multiple = multiple
        fills_vectors = in_channels % CHANNEL_MULTIPLE == 0 and out_channels % CHANNEL_MULTIPLE == 0
        self._supports_winograd = kernel_size in WINOGRAD_KERNEL_SIZES and stride == 1 and fills_vectors

    def forward(self, images: Tensor) -> Tensor:
        """Return the convolution of `images` (B, in_channels, H, W)."""
        if not self._supports_winograd or torch.compiler.is_compiling() or torch.jit.is_tracing() or not images.is_cpu:
            return super().forward(images)
        height, width = images.shape[-2:]
        output_height, output_width = height - height % self.multiple, width - width % self.multiple
        if _is_eager_cpu_float32(images) and self._is_winograd_faster(len(images), height * width):
            # This imports numba, which would slow the prediction for a single image.
            from toughen.models.convolution.winograd import Winograd

            outputs = Winograd.apply(images, self.weight, (output_height, output_width))
            return outputs if self.bias is None else outputs + self.bias[:, None, None]
        if (output_height, output_width) == (height, width):
            return super().forward(images)
        margin = self.kernel_size[0] // 2
        padding = [margin, margin + output_width - width, margin, margin + output_height - height]
        return nn.functional.conv2d(nn.functional.pad(images, padding), self.weight, self.bias)

    def _is_winograd_faster(self, batch_size: int, pixel_count: int) -> bool:
        thread_count = torch.get_num_threads()
        return (
            self.out_channels >= MIN_SINGLE_THREAD_CHANNELS * thread_count**2
            and (self.training or thread_count == 1)
            and batch_size > 1
            and batch_size * pixel_count >= MIN_PIXELS_PER_BATCH
        )


class FrozenConv3x3(nn.Conv2d):
    """A padded 3×3 convolution with a bias, whose weights must not change after its first call on a CPU.

    Args:
        in_channels: The input channel count, a multiple of `CHANNEL_MULTIPLE`.
        out_channels: The output channel count, a multiple of `CHANNEL_MULTIPLE`.
    """

    bias: Tensor

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        """Return the convolution of `images` (B, in_channels, H, W)."""
        if (
            _is_eager_cpu_float32(images)
            and not (images.requires_grad or self.weight.requires_grad)
            and len(images) >= MIN_FROZEN_BATCH_SIZE
            and torch.get_num_threads() <= MAX_FROZEN_THREAD_COUNT
        ):
            from toughen.models.convolution.winograd_inference import convolve_3x3

            return convolve_3x3(images, self._filters, self.bias)
        return super().forward(images)

    @functools.cached_property
    def _filters(self) -> Tensor:
        from toughen.models.convolution.winograd_inference import transform_filters

        return transform_filters(self.weight)


def _is_eager_cpu_float32(images: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not is_traced and images.is_cpu and images.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
