"""The everyday jobs of jobs.sh, and the ways to run each."""

from __future__ import annotations

import time
from argparse import Namespace
from dataclasses import dataclass

from suite.rig import SOURCE, run
from suite.site import Site
from suite.storms import Sample

SCRIPT = SOURCE / "bench" / "jobs.sh"
WRITERS = {"results": "out", "untar": "tree", "clone": "tree"}  # and the directory that each uses
READERS = {"scan": "data", "import": "env"}
JOBS = {**WRITERS, **READERS}

# The input cache and the mount trust no file that has just changed, and after this long the
# origin's client has forgotten what the last job asked.
SETTLING = 2.1


@dataclass(frozen=True)
class Way:
    label: str
    jobs: dict[str, str]
    word: str = ""  # the rule for the job's directory
    second: bool = False  # under --input-cache, after the same job in another mount


WAYS = {
    "direct": Way("Directly", JOBS),
    "stagefs": Way("stagefs", JOBS),
    "inplace": Way("`inplace`", WRITERS, "inplace"),
    "pack": Way("`pack`", JOBS, "pack"),
    "second": Way("Second job, `--input-cache`", READERS, second=True),
    "second-pack": Way("Second job, `--input-cache`, `pack`", READERS, "pack", second=True)}


def measure(options: Namespace, job: str, name: str) -> Sample:
    """Under stagefs the job is one `stagefs run`: its mount and its last flush count too."""
    way, io = WAYS[name], options.modes[-1]
    program = (options.passthrough_build or options.build) / "stagefs"
    with Site(options) as site:
        local, point = site.directory(), site.directory()
        words = ["--io", io, "--state-root", site.directory()]
        words += ["--rule", f"/{JOBS[job]}/** {way.word}"] if way.word else []
        words += ["--input-cache", site.directory()] if way.second else []

        def take(step: str, origin: object, staged: bool) -> None:
            script = [SCRIPT, step, job, local]
            if staged:
                run(program, "run", *words, origin, point, "--", "env", "-C", point, *script)
            else:
                run(*script, cwd=origin)

        take("prepare", site.backing, staged=False)
        if way.word == "pack" and job in READERS:
            run(program, "pack", "--remove", site.backing / JOBS[job])
        origin = site.origin()
        time.sleep(SETTLING if job in READERS else 0)
        if way.second:
            take("run", origin, staged=True)
            time.sleep(SETTLING)
        before = site.requests()
        began = time.monotonic()
        take("run", origin, staged=name != "direct")
        seconds = time.monotonic() - began
        sample = {kind: float(count - before[kind]) for kind, count in site.requests().items()}
        take("check", site.backing, staged=way.word == "pack")
        return {"seconds": seconds, **sample}
