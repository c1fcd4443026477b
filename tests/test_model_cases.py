"""Scripts on which the model test once failed."""

import pytest

from harness.twin import replay

CASES = {
    "a set mtime survives a kill while the file is open": [
        {}, ("write", "c", "replace", 0, 7, 0), ("utime", "c", 123456789),
        ("open", 0, "c", "update"), ("kill",)],
}


@pytest.mark.parametrize("name", CASES)
def test_case(mount, name):
    replay(mount, *CASES[name])
