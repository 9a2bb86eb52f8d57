import pytest

from toughen import Scene, Worn


@pytest.mark.parametrize("accessory", ["mask", "scarf", "sunglasses"])
def test_accessory_variants_render_differently(face, accessory):
    images = face.render([Scene(**{accessory: Worn(variant=variant)}) for variant in range(6)], 64)
    assert len({image.numpy().tobytes() for image in images}) == 6
