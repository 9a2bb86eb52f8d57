import ntpath
import re
import unicodedata
from pathlib import PureWindowsPath

import hypothesis
import hypothesis.strategies as st

from toughen.datasets.names import make_directory_names

NON_PORTABLE_NAMES = [
    *("a/b", "a\\b", "a_b", "a-b", "a:b", "..", ".", "", " ", "../up", "/etc", "C:\\x", ".hidden", "dot.", "dot"),
    *("Cat", "cat", "CAT ", "con", "NUL.txt", "com1", "what?", "caf\u00e9", "cafe\u0301", "stra\u00dfe", "STRASSE"),
    *("manifest.jsonl", "Toughen.json", "__MACOSX", "猫" * 200, "猫" * 201, "two\nlines", "\udce9"),
]


def test_portable_names_are_unchanged():
    names = ["cat", "Golden Retriever", "猫", "café", "001.Albatross", "t-shirt_top", "console", "3", "R&D (old)"]
    assert make_directory_names(names) == names


@hypothesis.given(st.lists(st.sampled_from(NON_PORTABLE_NAMES) | st.text(), unique=True))
@hypothesis.example(NON_PORTABLE_NAMES)
@hypothesis.example(["a/b", make_directory_names(["a/b"])[0]])
def test_any_classes_map_to_distinct_visible_subdirectories(classes):
    directory_names = make_directory_names(classes)
    assert len({unicodedata.normalize("NFD", name).casefold() for name in directory_names}) == len(classes)
    for name in directory_names:
        assert PureWindowsPath(ntpath.normpath(ntpath.join("out", name))).parts == ("out", name)
        assert not re.search(r'[<>:"|?*\x00-\x1f]|^\.|[. ]$', name)
        assert name.lower().split(".")[0] not in ("con", "nul", "com1", "__macosx")
        assert name.lower() not in ("manifest.jsonl", "toughen.json")
        assert len(name.encode()) <= 255
    assert make_directory_names(classes[::-1]) == directory_names[::-1]
