"""What reading costs on a real NFS server, in the guest of test_nfs.py, and that it stays fresh."""

import pytest

from test_nfs import guest, mount_both, nfs, pytestmark, rpc_counts, task  # noqa: F401

FILES = 200


def test_a_cold_scan_costs_little_more_than_directly(nfs):  # noqa: F811
    costs = {}
    for side, wrapper in ("direct", ""), ("staged", "stagefs run --ttl 1h . $PWD --"):
        nfs.sh(f"""mkdir -p /export/scan-{side}/d; cd /export/scan-{side}/d
            for i in $(seq {FILES}); do echo $i >$i; done; ls /nfs/a; sleep 3""")
        before = rpc_counts(nfs)
        assert nfs.sh(f"cd /nfs/a/scan-{side}; {wrapper} sh -c \"cat $PWD/d/*\" | sort -nu | wc -l"
                      ) == f"{FILES}\n"
        costs[side] = {name: round((count - before[name]) / FILES, 2)
                       for name, count in rpc_counts(nfs).items() if count > before[name]}
    print(costs)
    assert costs["staged"]["READ"] == 1
    # A slow guest outlasts the spans in which a check is needless, and then makes all four.
    assert sum(costs["staged"].values()) < sum(costs["direct"].values()) + 4.5


@pytest.mark.parametrize("look", ["true", "ls -l", "stat changed removed added || true"])
def test_a_task_sees_past_what_the_client_remembers(nfs, look):  # noqa: F811
    name = "remembered-" + look[:2]
    mount_both(nfs, name)
    nfs.sh(f"""mkdir /export/{name}/d; cd /export/{name}/d; echo 1 >changed; : >removed
        cd /nfs/a/{name}/d; {look}
        cd /export/{name}/d; echo 22 >changed; rm removed; echo 3 >added""")
    assert task(nfs, "a", "cd d; test ! -e removed; stat -c %s changed; cat added") == "3\n3\n"
