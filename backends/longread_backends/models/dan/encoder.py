"""DAN's fully convolutional encoder."""

import torch
from torch import Tensor
from torch.nn import functional

from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.transfer import copy_to_device

_CONV_BLOCK_CONFIGS = (  # Input channels, output channels, and the (vertical, horizontal) stride of the last layer.
    (3, 16, (1, 1)),
    (16, 32, (2, 2)),
    (32, 64, (2, 2)),
    (64, 128, (2, 2)),
    (128, 128, (2, 1)),
    (128, 128, (2, 1)),
)
_SEPARABLE_BLOCK_COUNT = 4
_SEPARABLE_BLOCK_CHANNELS = 128
_INSTANCE_NORM_EPS = 1e-3


class _Conv2d:
    """A float32 convolution with padding `kernel_size // 2`.

    `shape` is (output channels, input channels per group, kernel size). The group count follows from the input.
    """

    def __init__(
        self, weights: CheckpointWeights, prefix: str, shape: tuple[int, int, int], stride: tuple[int, int]
    ) -> None:
        out_channels, group_channels, kernel_size = shape
        kernel = weights.load_float32_tensor(f"{prefix}.weight", out_channels, group_channels, kernel_size, kernel_size)
        self._kernel = kernel.contiguous(memory_format=torch.channels_last)
        self._bias = weights.load_float32_tensor(f"{prefix}.bias", out_channels)
        self._stride = stride

    def __call__(self, x: Tensor) -> Tensor:
        _, group_channels, kernel_size, _ = self._kernel.shape
        group_count = x.shape[1] // group_channels
        return functional.conv2d(x, self._kernel, self._bias, self._stride, kernel_size // 2, groups=group_count)


def _apply_block(layers: list[list[_Conv2d]], x: Tensor) -> Tensor:
    """Apply three `layers` to `x`, [1, channels, height, width]: conv, ReLU, conv, ReLU, instance norm, conv.

    Each layer is one standard convolution, or a depthwise and a pointwise convolution.
    """
    for layer_index, convolutions in enumerate(layers):
        if layer_index == 2:
            variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
            x = x.sub_(mean).mul_((variance + _INSTANCE_NORM_EPS).rsqrt())
        for convolution in convolutions:
            x = convolution(x)
        if layer_index < 2:
            x = x.relu_()
    return x


class DanEncoder:
    """Standard convolution blocks followed by depthwise separable ones.

    Images are encoded one at a time, because batch padding would change the instance norm statistics.
    """

    def __init__(self, hidden_size: int, weights: CheckpointWeights, device: torch.device) -> None:
        def load_conv(prefix: str, in_channels: int, out_channels: int, stride: tuple[int, int]) -> list[_Conv2d]:
            return [_Conv2d(weights, prefix, (out_channels, in_channels, 3), stride)]

        def load_separable_conv(prefix: str, in_channels: int, out_channels: int) -> list[_Conv2d]:
            shapes = {"depth_conv": (in_channels, 1, 3), "point_conv": (out_channels, in_channels, 1)}
            return [_Conv2d(weights, f"{prefix}.{name}", shape, (1, 1)) for name, shape in shapes.items()]

        self._device = device
        self._conv_blocks = [
            [
                load_conv(f"encoder.init_blocks.{i}.conv1", in_channels, out_channels, (1, 1)),
                load_conv(f"encoder.init_blocks.{i}.conv2", out_channels, out_channels, (1, 1)),
                load_conv(f"encoder.init_blocks.{i}.conv3", out_channels, out_channels, stride),
            ]
            for i, (in_channels, out_channels, stride) in enumerate(_CONV_BLOCK_CONFIGS)
        ]
        separable_out_channels = [_SEPARABLE_BLOCK_CHANNELS] * (_SEPARABLE_BLOCK_COUNT - 1) + [hidden_size]
        self._separable_blocks = [
            [
                load_separable_conv(f"encoder.blocks.{i}.conv1", _SEPARABLE_BLOCK_CHANNELS, out_channels),
                load_separable_conv(f"encoder.blocks.{i}.conv2", out_channels, out_channels),
                load_separable_conv(f"encoder.blocks.{i}.conv3", out_channels, out_channels),
            ]
            for i, out_channels in enumerate(separable_out_channels)
        ]

    def __call__(self, image: Pixels) -> Tensor:
        """Encode `image` to float32 [rows, columns, hidden_size]. Pixels stay in 0 to 255, as in upstream's example."""
        x = copy_to_device(image.copy(), self._device).float()[None].permute(0, 3, 1, 2)
        for block in self._conv_blocks:
            x = _apply_block(block, x).relu_()
        for block in self._separable_blocks:
            y = _apply_block(block, x)
            x = y + x if y.shape == x.shape else y
        return x[0].permute(1, 2, 0)
