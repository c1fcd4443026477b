"""The checks of the source's structure, on small projects with planted faults."""

import pytest

from harness import SOURCE, need, run

pytestmark = [pytest.mark.once, pytest.mark.unsanitized]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def project(work, chain):
    """Builds a project in which each file of `chain` calls the next."""
    files = sorted(set(chain))
    for number, name in enumerate(files):
        callees = [files.index(b) for a, b in zip(chain, chain[1:]) if a == name]
        body = "".join(f"void f{callee}(void); f{callee}(); " for callee in callees)
        write(work / "top" / name, f"void f{number}(void) {{ {body}}}\n")
    write(work / "top/meson.build", f"project('planted', 'c')\nstatic_library('x', {files})\n")
    run(need("meson"), "setup", work / "top/out", work / "top")
    run(need("ninja"), "-C", work / "top/out")
    return work / "top/out"


@pytest.mark.parametrize("chain, fault", [
    ("a/1.c a/2.c a/b/3.c c/4.c", None),
    ("a/1.c a/2.c a/3.c a/1.c", None),
    ("a/1.c tests/2.c a/3.c", None),
    ("a/1.c a/2.c a/3.c a/4.c a/1.c",
     "4 files call each other in a circle:\n    a/1.c -> a/2.c: f1"),
    ("a/1.c b/2.c a/3.c", "2 folders call each other in a circle:\n    a -> b: f2\n    b -> a: f1"),
    ("a/1.c a/b/2.c a/3.c", "2 folders"),
    ("a/1.c b/2.c c/3.c a/4.c", "3 folders")])
def test_circles_of_calls(work, chain, fault):
    result = run(SOURCE / ".ci/check-calls", project(work, chain.split()), status=1 if fault else 0)
    assert (fault or "in order") in result.stdout


def test_a_build_that_is_not_done_does_not_pass(work):
    built = project(work, ["a/1.c", "b/2.c"])
    next(built.rglob("*.o")).unlink()
    assert "the build is done" in run(SOURCE / ".ci/check-calls", built, status=2).stderr


@pytest.mark.parametrize("source, header, fault", [
    ("stage/flush/a.c", '"stage/flush/plan.h"', None),
    ("stage/flush/a.c", '"stage/inode/inode.h"', None),
    ("stage/flush/a.c", '"stage/stage.h"', None),
    ("cli/a.c", '"util/text.h"', None),
    ("tests/unit/a.c", '"cache/store.h"', None),
    ("fuzz/a.c", '"origin/remote/reply.h"', None),
    ("stage/a.c", '"cache/store.h"', "include cache/cache.h"),
    ("stage/a.h", '<cache/store.h>', "include cache/cache.h"),
    ("stage/a.c", '"stage/flush/plan.h"', "include stage/flush/flush.h"),
    ("stage/flush/a.c", '"stage/core.h"', "include stage/stage.h"),
    ("origin/inputs/a.c", '"origin/remote/url.h"', "include origin/remote/remote.h"),
    ("stage/a.c", '"../cache/store.h"', "from the top"),
    ("stage/a.c", '"flush/plan.h"', "from the top"),
    ("stage/a.c", '"util/../cache/store.h"', "from the top"),
    ("cache/a.c", '"stage/stage.h"', "cache/ may not include stage/")])
def test_includes(work, source, header, fault):
    write(work / source, f"#include <errno.h>\n#include {header}\n")
    said = run(SOURCE / ".ci/check-source", source, cwd=work, status=1 if fault else 0).stdout
    assert (said.startswith(f"{source}:2: ") and fault in said) if fault else not said
