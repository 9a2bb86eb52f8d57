"""The dataset of `toughen demo`."""

import numpy as np
from sklearn.datasets import load_digits

from toughen.datasets.demo_digits import DEVELOPMENT_DIGIT_COUNT, load_handwritten_digits


def test_handwritten_digits_are_real_scans_outside_the_development_set():
    scans = load_digits()
    digits = load_handwritten_digits()
    assert np.bincount([digit.label for digit in digits]).tolist() == [20] * 10
    assert len({digit.dataset_index for digit in digits} & set(range(DEVELOPMENT_DIGIT_COUNT, 1797))) == 200
    for index, label, image in digits[::15]:
        inverted_pixels = 255 - np.asarray(image.crop((7, 7, 57, 57)).resize((8, 8)), float)
        assert label == scans.target[index]
        assert np.corrcoef(inverted_pixels.ravel(), scans.data[index])[0, 1] > 0.95
