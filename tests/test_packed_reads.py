"""Under the rule `pack`, every mount shows packed files as ordinary ones."""

import errno
import mmap
import os
import shutil

import pytest

from harness import (
    assert_same_tree, contents, populate, random_bytes, stagefs, wait_until,
)

RULES = "out/** pack"


def packs(directory):
    return sorted(directory.rglob("stagefs-*.tar"))


@pytest.fixture
def writer(mount, origin):
    (origin / "out").mkdir()
    return mount(rules=RULES, flush_delay="1h")


def test_another_mount_shows_the_files_and_no_archive(mount, origin, writer):
    data = random_bytes(300_000)
    populate(writer, {"out/d/e/data": data, "out/d/empty": "", "out/hollow": None})
    shutil.copy("/bin/echo", writer / "out/echo")
    writer.sh("ln -s d/e out/link; chmod 754 out/d/empty; touch -d 2001-02-03 out/d/empty out/d")
    writer.sync()
    assert os.listdir(origin / "out") == [packs(origin)[0].name]

    reader = mount(rules=RULES)
    assert_same_tree(reader, writer)
    assert (reader / "out/d").stat().st_mtime_ns == (writer / "out/d").stat().st_mtime_ns
    assert reader.sh("out/echo runs").stdout == "runs\n"
    with open(reader / "out/link/data") as file, \
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped[:] == data
    assert not (reader / "out" / packs(origin)[0].name).exists()


@pytest.mark.once
def test_a_new_pack_is_seen_by_a_task_at_once_and_by_others_after_the_ttl(mount, writer):
    patient, quick = mount(rules=RULES, ttl="1h"), mount(rules=RULES, ttl="50ms")
    writer.exec("mkdir out/d; echo 1 >out/d/f")
    for reader in patient, quick:
        assert reader.exec("cat out/d/*").stdout == "1\n"
    writer.exec("echo 2 >out/d/f; echo 3 >out/d/g")
    assert patient.sh("ls out/d").stdout == "f\n"
    assert patient.exec("cat out/d/*").stdout == "2\n3\n"
    wait_until(lambda: contents(quick / "out/d") == {"f": "2\n", "g": "3\n"}, "the new pack")


@pytest.mark.once
def test_a_new_name_moves_the_time_of_its_packed_directory(mount, writer):
    writer.exec("mkdir out/d; touch -d 2001-02-03 out/d")
    writer.exec("touch out/d/f")
    time = (mount(rules=RULES) / "out/d").stat().st_mtime_ns
    assert time == (writer / "out/d").stat().st_mtime_ns > 1.5e18


@pytest.mark.once
def test_reading_a_packed_tree_asks_nothing_about_its_names(mount, meter, writer):
    files = {f"out/{i % 20}/{i}": f"result {i}\n" for i in range(100)}
    populate(writer, files)
    writer.sync()
    reader = mount(origin=meter, rules=RULES, ttl="1h")
    with meter.watch() as asked:
        assert {path: (reader / path).read_text() for path in files} == files
        assert not any((reader / f"out/{i}/absent").exists() for i in range(20))
        assert len(contents(reader / "out")) == 120
    below = {path for _, path in asked.seen if path.startswith("out/")}
    assert below == {f"out/{packs(meter.directory)[0].name}"}
    assert len(asked.seen) < 40


@pytest.mark.once
def test_an_ordinary_file_hides_a_member(mount, origin, writer):
    writer.exec("mkdir out/d; echo packed >out/d/f; echo packed >out/d/g; echo packed >out/h")
    populate(origin, {"out/d/f": "ordinary", "out/d/new": "new", "out/h/x": "x"})
    assert contents(mount(rules=RULES) / "out") == {
        "d": None, "d/f": "ordinary", "d/g": "packed\n", "d/new": "new", "h": None, "h/x": "x"}


@pytest.mark.once
@pytest.mark.parametrize("rule", ["out/** pack", "*/** pack", "*.dat pack", "*/d/** pack"])
def test_every_shape_of_pattern_reads_what_it_packs(mount, origin, rule):
    one = mount(rules=rule)
    one.exec("mkdir -p out/d/e; echo x >out/d/e/f.dat")
    assert packs(origin) and not list(origin.rglob("*.dat"))
    assert contents(mount(rules=rule)) == {
        "out": None, "out/d": None, "out/d/e": None, "out/d/e/f.dat": "x\n"}


@pytest.mark.once
def test_packs_in_a_deeper_directory_are_read_and_changed(mount, origin):
    mount(rules="out/d/** pack").exec("mkdir -p out/d; echo 1 >out/d/f; echo 2 >out/d/g")
    mount(rules=RULES).exec("rm out/d/f; echo 3 >out/d/h; echo 4 >out/i")
    assert contents(mount(rules=RULES) / "out") == {
        "d": None, "d/g": "2\n", "d/h": "3\n", "i": "4\n"}
    assert contents(mount(rules="out/d/** pack") / "out/d") == {"g": "2\n", "h": "3\n"}


def test_an_open_file_keeps_its_bytes_when_another_node_replaces_it(mount, writer):
    data = random_bytes(1 << 20)
    populate(writer, {"out/f": data})
    writer.sync()
    reader = mount(rules=RULES)
    with open(reader / "out/f", "rb", buffering=0) as file:
        start = file.read(100)
        writer.exec("echo new >out/f")
        assert reader.exec("cat out/f").stdout == "new\n"
        assert start + file.read() == data


@pytest.mark.once
@pytest.mark.parametrize("damage", ["cut", "foreign"])
def test_a_bad_archive_gives_an_error_that_names_it(mount, origin, writer, damage):
    writer.exec("echo x >out/f")
    bad = packs(origin)[0]
    good = bad.read_bytes()
    bad.write_bytes(good[:1500] if damage == "cut" else b"no archive")
    reader = mount(rules=RULES, ttl="0")
    for call in os.listdir, lambda top: os.stat(top / "f"):
        with pytest.raises(OSError) as error:
            call(reader / "out")
        assert error.value.errno == errno.EIO
    wait_until(lambda: bad.name in reader.log(), "the warning")
    bad.write_bytes(good)
    assert contents(reader / "out") == {"f": "x\n"}


@pytest.mark.once
def test_a_file_cannot_take_the_name_of_a_pack(writer):
    assert "not permitted" in writer.sh("echo x >out/stagefs-1.0-src.tar", status=1).stderr
    writer.sh("echo x >stagefs-1.0-src.tar")


@pytest.mark.once
def test_packed_entries_are_evicted(mount, origin):
    populate(origin, {f"out/{i // 500}/{i}": "" for i in range(4500)})
    stagefs("pack", "--remove", origin / "out")
    fs = mount(rules=RULES, cache_size="4M", ttl="1h")
    count = "find out -type f | wc -l"
    assert fs.sh(count).stdout == "4500\n"

    def evicted():
        """A sweep spares what was used in the last second, and starts again after a listing."""
        fs.sh("ls out/8")
        return fs.status()["cache"]["entries"] < 4096

    wait_until(evicted, "the eviction")
    assert fs.sh(count).stdout == "4500\n"


@pytest.mark.once
def test_status_says_when_a_tree_should_be_merged(mount, origin, writer):
    writer.exec("echo x >out/f")
    assert writer.status()["packs"] == [{"path": "out", "packs": 1, "merge": False}]
    assert "stagefs pack" not in stagefs("status", writer).stdout
    for i in range(99):
        shutil.copy(packs(origin)[0], origin / f"out/stagefs-copy-{i}.tar")
    assert writer.exec("cat out/*").stdout == "x\n"
    assert writer.status()["packs"] == [{"path": "out", "packs": 100, "merge": True}]
    assert f"stagefs pack {origin}/out" in stagefs("status", writer).stdout


def test_a_reader_and_a_writer_go_on_while_their_tree_is_packed_and_merged(mount, origin):
    data = random_bytes(2 << 20)
    populate(origin, {"out/d/large": data, "out/d/f": "1\n", "out/g": "g\n"})
    fs = mount(rules=RULES, flush_delay="1h", ttl="1h")
    with open(fs / "out/d/large", "rb", buffering=0) as file:
        start = file.read(100)
        fs.sh("echo 2 >>out/d/f; rm out/g")
        stagefs("pack", "--remove", origin / "out")
        fs.sync()
        fs.sh("mv out/d/f out/f")
        stagefs("pack", "--remove", origin / "out")
        assert start + file.read() == data
    fs.sync()
    fs.evict()
    for each in fs, mount(rules=RULES):
        assert contents(each / "out") == {"d": None, "d/large": os.fsdecode(data), "f": "1\n2\n"}
