"""Two nodes and a scheduler, for the tests that run engines."""

import os
import shlex
import shutil

from harness import SOURCE, Node, contents, is_mounted, need, populate, run, wait_until

DISPATCHER = """#!/bin/bash
turn=$(flock {log} sh -c 'wc -l <{log}; echo {name} >>{log}')
pids=({pids})
exec nsenter --target="${{pids[turn % 2]}}" --mount --uts env --chdir "$PWD" PATH={path} {name} "$@"
"""


class Cluster:
    """`shared` has one path on every host. Under `env`, each program named in `dispatched` runs on
    the nodes in turn, as if a scheduler had placed it."""

    def __init__(self, work, shared, dispatched=("stagefs-bash", "stagefs-rm")):
        self.shared, self.log = shared, work / "dispatched"
        self.nodes = [Node("node-a"), Node("node-b")]
        self.env = {"PATH": f"{work}/bin:{os.environ['PATH']}"}
        self.log.touch()
        for name in dispatched:
            populate(work, {f"bin/{name}": DISPATCHER.format(
                log=self.log, name=name, path=shlex.quote(os.environ["PATH"]),
                pids=" ".join(str(node.pid) for node in self.nodes))})
            (work / "bin" / name).chmod(0o755)

    def mount(self, mount, **options):
        """Mounts over the shared directory on each node."""
        return [mount(origin=self.shared, at=self.shared, node=node, **options)
                for node in self.nodes]

    def mounted(self):
        return [is_mounted(self.shared, node) for node in self.nodes]

    def wait_unmounted(self):
        wait_until(lambda: not any(self.mounted()), "the mounts to go")

    def dispatched(self):
        return self.log.read_text().split()


def run_offline(*command, **options):
    """Runs an engine where loopback is the only network. Swift tells its workers every address but
    127.0.0.1, so there is a second."""
    __tracebackhide__ = True
    need("ip", "iproute2")
    return run("unshare", "--net", "sh", "-ec",
               'ip link set lo up; ip address add 127.0.0.2/8 dev lo; exec "$@"', "sh", *command,
               **options)


def input_text(number, edition):
    return f"input {number % 10} of {edition}\n"


def set_up_example(name, directory, edition="the first run"):
    """Every example joins pairs of in/0 to in/9 into out/first-I, and those into out/second-I."""
    if name:
        shutil.copytree(SOURCE / "examples" / name, directory, dirs_exist_ok=True)
    populate(directory, {f"in/{i}": input_text(i, edition) for i in range(10)})


def assert_outputs(directory, width, edition="the first run"):
    __tracebackhide__ = True
    first = [input_text(i, edition) + input_text(i + 1, edition) for i in range(width)]
    assert contents(directory / "out") == {
        **{f"first-{i}": first[i] for i in range(width)},
        **{f"second-{i}": first[i] + first[(i + 1) % width] for i in range(width)}}
