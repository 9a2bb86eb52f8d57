import json

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

import toughen
from toughen.core.unknowns import decide_unknown
from toughen.training.run_records import load_held_out


@pytest.mark.parametrize("to_array", [np.array, torch.tensor])
def test_rejected_image_is_unknown_at_every_threshold(to_array):
    scores, is_rejected = to_array([0.0, 1.0, 2.0, 0.0]), to_array([False, False, False, True])
    assert decide_unknown(scores, 1.0).tolist() == [False, False, True, False]
    assert decide_unknown(scores, 1.0, is_rejected).tolist() == [False, False, True, True]
    assert decide_unknown(scores, None, is_rejected).tolist() == [False, False, False, True]


def test_all_commands_reject_an_image_without_a_face(portrait, tmp_path):
    second = Image.fromarray((255 * skimage.data.lfw_subset()[1]).astype("uint8")).resize((120, 120))
    faces = {"eileen": Image.open(portrait).crop((110, 10, 340, 240)), "second": second}
    for name, face in faces.items():
        for split in ("train", "val"):
            (tmp_path / "data" / split / name).mkdir(parents=True)
        face.save(tmp_path / "data" / "train" / name / "face.png")
    for name, texture in (("eileen", skimage.data.brick()), ("second", skimage.data.grass())):
        Image.fromarray(texture[:150, :150]).save(tmp_path / "data" / "val" / name / "texture.png")
    run, val = tmp_path / "run", tmp_path / "data" / "val"
    toughen.train(tmp_path / "data", run, "none", task="people")
    assert load_held_out(run).is_rejected.tolist() == [True, True]

    # No score exceeds this threshold, so only the lack of a face can make an image unknown.
    description = json.loads((run / "classifier.json").read_text())
    (run / "classifier.json").write_text(json.dumps(description | {"threshold": 100.0}))
    classifier = toughen.load(run)
    assert [row["unknown"] for row in classifier.predict([val, faces["eileen"]])] == [True, True, False]
    assert classifier.is_unknown(load_held_out(run).apply_temperature(1.0)).all()
    results = toughen.evaluate(run, test=val, ood=val / "eileen")
    assert results["accepted"] == 0
    assert results["ood"]["eileen"]["accepted"] == 0
