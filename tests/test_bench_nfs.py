"""`stagefs bench` on a real NFS server, in the guest of test_nfs.py."""

import json

import pytest

from test_nfs import guest, nfs, pytestmark  # noqa: F401


@pytest.mark.parametrize("meter", ["", "--no-meter"])
def test_bench_reports_the_clients_rpcs(nfs, meter):  # noqa: F811
    result = json.loads(nfs.sh(
        f"stagefs bench --json --tasks 36 --workers 2 --flush-delay 1h {meter} /nfs/a"))
    direct, staged = (result[run]["rpcs"] for run in ("direct", "staged"))
    assert direct["by_kind"]["SYMLINK"] == 2 * 36 and "SYMLINK" not in staged["by_kind"]
    assert staged["by_kind"]["WRITE"] == 2 * 36 and staged["total"] < direct["total"] / 2
    assert "stagefs-bench" not in nfs.sh("ls /export")
