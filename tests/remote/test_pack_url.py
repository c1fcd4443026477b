"""`stagefs pack` on servers."""

import pytest

from harness import contents, stagefs
from harness.servers import on

pytestmark = pytest.mark.once


@on("s3", "dav")
def test_a_tree_on_a_server_is_packed_and_merged(site, work):
    for files in ({"d/f": b"old", "d/e/g": b"kept"}, {"d/f": b"newer"}):
        for path, data in files.items():
            site.write(path, data)
        stagefs("pack", "--remove", site.url, **site.options)
    [name] = site.files()
    (work / name).write_bytes(site.read(name))
    stagefs("unpack", "--into", "into", name)
    assert contents(work / "into") == {"d": None, "d/f": "newer", "d/e": None, "d/e/g": "kept"}


@on("http")
def test_a_web_server_is_refused(site):
    assert "read-only" in stagefs("pack", site.url, status=1).stderr
