import io
from types import SimpleNamespace

import pytest
from PIL import Image

from toughen.imaging.decode import encode_png
from toughen.inference.regions import select_region_proposer
from toughen.preprocessing import ArrayPreprocessing


class UnseekableStream(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation


@pytest.mark.parametrize("every_face", [True, False])
@pytest.mark.parametrize("open_stream", [UnseekableStream, lambda data: SimpleNamespace(read=io.BytesIO(data).read)])
def test_unseekable_stream_without_a_face_gives_one_region(every_face, open_stream):
    stream = open_stream(encode_png(Image.new("RGB", (80, 80), "teal")))
    backend = SimpleNamespace(preprocessing=ArrayPreprocessing(32, "face"), object_detector=None)
    (region,) = select_region_proposer(backend, every_face).propose(stream).regions
    assert (region.box, region.pixels[0, 0].tolist()) == (None, [0, 128, 128])
