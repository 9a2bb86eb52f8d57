import numpy as np
import pytest
import torch

from toughen.models.backbones.avx2_vit import Avx2Vit
from toughen.models.backbones.int8_linear import Int8Linear, can_compile_kernel
from toughen.models.backbones.quantized_vit import GELU_RANGE, SIGNED_RANGE, build_vit_graph, create_session
from toughen.models.backbones.vit import TransformerBlock, VisionTransformer
from toughen.models.backbones.vit_runner import VitRunner

pytestmark = pytest.mark.skipif(not can_compile_kernel(), reason="The processor has no AVX2.")


@pytest.fixture(scope="module")
def vit():
    network = VisionTransformer(16, 4, 1, [TransformerBlock(128) for _ in range(3)]).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for tensor in network.state_dict().values():
        tensor.normal_(0, 0.3, generator=generator)
    return network


@pytest.mark.parametrize("input_range", [SIGNED_RANGE, GELU_RANGE])
@pytest.mark.parametrize("row_count", [0, 1, 7, 700])
@pytest.mark.parametrize("max_weight", [20, 40, 63])
def test_sums_are_exact_even_where_16_bits_would_overflow(input_range, row_count, max_weight):
    generator, max_level = np.random.default_rng(0), 255 - input_range.zero_point
    min_level = -min(input_range.zero_point, max_level)
    integers = generator.integers(-max_weight, max_weight + 1, (32, 512), np.int8)
    integers[16], integers[17] = max_weight, -max_weight
    levels = generator.integers(min_level, max_level + 1, (row_count, 512))
    levels[:, 0], levels[::13] = max_level, max_level
    layer = Int8Linear((integers, np.ones(32, np.float32), np.zeros(32, np.float32)), input_range)
    np.testing.assert_array_equal(layer((2 * levels / max_level).astype(np.float32)), 2 * levels @ integers.T)


def test_nan_spreads_only_to_its_row():
    layer = Int8Linear((np.ones((16, 32), np.int8), np.ones(16, np.float32), np.zeros(16, np.float32)), SIGNED_RANGE)
    rows = np.ones((2, 32), np.float32)
    rows[0, 5] = np.nan
    np.testing.assert_array_equal(layer(rows)[:, 0], [np.nan, 32 * 127])


@pytest.mark.parametrize("shape", [(16, 16), (80, 120)])
def test_tokens_equal_those_of_the_onnx_graph(vit, shape):
    images, is_resizable = np.random.default_rng(0).standard_normal((2, 3, *shape), np.float32), shape != (16, 16)
    expected = create_session(build_vit_graph(vit, is_resizable)).run(None, {"images": images})[0]
    np.testing.assert_array_equal(Avx2Vit(vit, is_resizable)(images), expected)


def test_tokens_do_not_depend_on_the_batch_or_on_earlier_calls(vit):
    runner, images = VitRunner(vit), list(np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32))
    first_tokens = runner.compute_tokens(images[:1])[0]
    np.testing.assert_array_equal(runner.compute_tokens(images)[0], first_tokens)
