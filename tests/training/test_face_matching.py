import json
from pathlib import Path

import pytest
from PIL import Image

import toughen
from toughen.training.face_matching import MATCHED_FACE


@pytest.mark.parametrize("has_portrait", [True, False])
def test_group_photo_uses_the_face_of_its_class(real_data, tmp_path, has_portrait):
    names = [path.name for path in sorted((real_data / "london" / "neutral").iterdir())]

    def read_portrait(index, expression="neutral"):
        return Image.open(real_data / "london" / expression / names[index])

    def save_couple(name, member, stranger):
        couple = Image.new("RGB", (1250, 675), "white")
        couple.paste(member.resize((500, 500)), (0, 100))
        couple.paste(stranger, (575, 0))
        couple.save(tmp_path / "data" / "0" / name)

    for index in range(3):
        (tmp_path / "data" / str(index)).mkdir(parents=True)
        if index or has_portrait:
            read_portrait(index).save(tmp_path / "data" / str(index) / "portrait.jpg")
    save_couple("couple.jpg", read_portrait(0, "smiling"), read_portrait(5))
    if not has_portrait:
        save_couple("other-couple.jpg", read_portrait(0), read_portrait(6))

    classifier = toughen.train(tmp_path / "data", tmp_path / "run", "none")
    member, stranger = classifier.predict([read_portrait(0, "smiling"), read_portrait(5, "smiling")])
    assert (member["label"], member["unknown"], stranger["unknown"]) == ("0", False, True)
    remarks = json.loads((tmp_path / "run" / "results.json").read_text())["remarks"]
    assert "couple.jpg" in {Path(remark["path"]).name for remark in remarks if remark["text"] == MATCHED_FACE}
