import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from reference import formulas

from toughen import ToughenError
from toughen.functional import low_pass, recombine, swap_bands

sizes = st.integers(1, 40)


def make_image_pair(*shape):
    return torch.rand(2, *shape, generator=torch.Generator().manual_seed(1))


@given(sizes, sizes, st.sampled_from([1, 3]), st.floats(0, 30) | st.integers(0, 30))
@example(17, 11, 3, 4)
@example(32, 32, 3, 5)  # (3, 4) lies exactly on the cutoff, which belongs to the high band.
@example(32, 32, 1, 16)
@example(31, 31, 1, 15.5)
@example(32, 32, 1, float("inf"))
@example(224, 200, 3, 28)
def test_swap_bands_matches_the_formula(height, width, channels, radius):
    x, y = make_image_pair(2, channels, height, width)
    np.testing.assert_allclose(swap_bands(x, y, radius), formulas.swap_bands(x, y, radius), atol=1e-4)


@given(sizes, sizes, st.sampled_from([1, 3]))
@example(17, 11, 3)
@example(224, 224, 3)
def test_recombine_matches_the_formula(height, width, channels):
    x, y = make_image_pair(2, channels, height, width)
    np.testing.assert_allclose(recombine(x, y), formulas.recombine(x, y), atol=1e-4)


@pytest.mark.parametrize("level", [0.0, 0.5])
def test_recombine_takes_zero_phase_where_there_is_no_amplitude(level):
    x, y = torch.full((1, 1, 8, 8), level), torch.rand(1, 1, 8, 8)
    np.testing.assert_allclose(recombine(x, y), formulas.recombine(x, y), atol=1e-4)


def test_default_radius_is_an_eighth_of_the_shorter_side():
    x = torch.rand(3, 48, 64)
    assert torch.equal(low_pass(x), low_pass(x, 6))


def test_autocast_does_not_lower_the_precision():
    x, y = make_image_pair(2, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        result = swap_bands(x, y, 4)
    np.testing.assert_allclose(result, formulas.swap_bands(x, y, 4), atol=1e-4)


def test_gradients_flow_after_a_first_call_in_inference_mode():
    x, y = make_image_pair(1, 1, 9, 7).double()
    with torch.inference_mode():
        swap_bands(x, y, 2.25)
    assert torch.autograd.gradcheck(lambda image: swap_bands(image, y, 2.25), x.clone().requires_grad_())


@pytest.mark.parametrize(
    ("operation", "pattern"),
    [
        (lambda x: swap_bands(x, x[:1], 4), r"\(2, 3, 8, 8\).*\(1, 3, 8, 8\)"),
        (lambda x: swap_bands(x, x, -1), "radius.*-1"),
        (lambda x: swap_bands(x, x, float("nan")), "radius.*nan"),
        (lambda x: recombine(x.byte(), x.byte()), "torch.uint8"),
    ],
)
def test_invalid_input_error_names_the_value(operation, pattern):
    with pytest.raises(ToughenError, match=pattern):
        operation(torch.rand(2, 3, 8, 8))
