"""Whole histories on WebDAV and S3, compared with a plain directory: random ones, and ones in which
the daemon is killed, or an answer is lost, at each change that reaches the server."""

import itertools
import os
import random
import shutil
import threading

import pytest

from harness import contents, populate, sh
from harness.servers import on, s3_environment, slowly

pytestmark = pytest.mark.once

START = {"a/one": "1", "a/sub/two": "2", "b/three": "3", "four": "4", "five": "5"}
NAMES = ["a", "b", "sub", "one", "four"]


def begin(site, work):
    for path, text in START.items():
        site.write(path, text.encode())
    populate(work / "model", START)
    return work / "model"


def at_site(site):
    return {path: site.read(path).decode() for path in site.files()}


def files_of(top):
    return {path: text for path, text in contents(top).items() if text is not None}


def random_step(chance, number):
    def path():
        return "/".join(chance.choices(NAMES, k=chance.choice([1, 1, 2])))

    def write(top, mode):
        with open(top / one, mode) as file:
            file.write(f"<{number}>")

    one, other = path(), path()
    return chance.choice([
        lambda top: write(top, "w"), lambda top: write(top, "a"), lambda top: os.mkdir(top / one),
        lambda top: os.rename(top / one, top / other),
        lambda top: os.rename(top / other, top / one),
        lambda top: os.unlink(top / one), lambda top: os.rmdir(top / one),
        lambda top: shutil.rmtree(top / one), lambda top: os.truncate(top / one, 2),
        lambda top: (top / one).read_text(), lambda top: sorted(os.listdir(top / one))])


def outcome(step, top):
    try:
        return step(top)
    except OSError as error:
        return error.errno


@on("dav", "rclone", "s3", *slowly("apache", "xrootd", "dcache"))
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow)
                                       for seed in range(1, 12))])
def test_a_random_history(site, mount, work, seed):
    model, chance = begin(site, work), random.Random(seed)
    staged = mount(origin=site.url, flush_delay=chance.choice(["0s", "1h"]), ttl="0s",
                   **site.options)
    for number in range(300 if seed else 150):
        step = random_step(chance, number)
        assert outcome(step, staged.path) == outcome(step, model), f"step {number}"
        if chance.random() < 0.08:
            staged.sync()
            assert at_site(site) == files_of(model), f"step {number}"
            staged.evict()
    assert contents(staged.remount()) == contents(model)


SCRIPT = "mv a c; echo new >c/new; echo more >>four; mv five b/three; mkdir d; rm -r c/sub"


@on("dav", "s3", *slowly("apache", "xrootd", "dcache"))
@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.timeout(600)
def test_a_flush_survives_a_fault_at_any_change(kind, mount, serve, work, killed, stride):
    for nth in range(stride // 2, 100, stride):
        site, changes, struck = kind[1](), itertools.count(), threading.Event()

        def script(request):
            if request.command in ("GET", "HEAD", "PROPFIND") or next(changes) != nth:
                return request.forward(site.port)
            request.ask(site.port)
            if killed:
                staged.kill()
            struck.set()
            request.drop()

        proxy = serve(script)
        model = begin(site, work / str(nth))
        staged = mount(origin=site.url.replace(f":{site.port}", f":{proxy.port}"),
                       env=s3_environment(proxy.port), flush_delay="1h")
        sh(SCRIPT, cwd=model)
        staged.sh(SCRIPT)
        if staged.sync(status=None if killed else 0).returncode:
            assert struck.wait(60)
            staged.start().sync()
        assert at_site(site) == files_of(model), f"change {nth}"
        assert contents(staged.remount()) == contents(model), f"change {nth}"
        staged.umount()
        if not struck.is_set():
            break
    assert nth > stride
