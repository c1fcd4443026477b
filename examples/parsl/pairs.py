"""Parsl on stagefs. In a shared directory that holds in/0 to in/9:

    stagefs run --profile parsl . . -- python pairs.py [WIDTH]

For a cluster, replace LocalProvider with the site's provider, and the address with one that the
nodes can reach.
"""

import functools
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.executors.high_throughput.executor import DEFAULT_LAUNCH_CMD
from parsl.providers import LocalProvider

UNLESS_MOUNTED = """if [ "$(findmnt -no FSTYPE -T "$0" | tail -n 1)" = fuse.stagefs ]; then
    while [ "$1" != -- ]; do shift; done; shift; exec "$@"
fi; exec stagefs "$@"
"""


def run_as_task(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import subprocess

    with subprocess.Popen(["stagefs", "exec", "--attach"], text=True, stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE, stderr=subprocess.PIPE) as stagefs:
        ready = stagefs.stdout and stagefs.stdout.readline()
        try:
            result = function(*args, **kwargs) if ready else None
        finally:
            message = stagefs.communicate()[1]
    if stagefs.returncode:
        raise OSError(message)
    return result


def barrier(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function sees what other nodes have flushed, and returns once its own files are at the
    origin. It raises if they are not."""
    return functools.update_wrapper(functools.partial(run_as_task, function), function)


class StagedExecutor(HighThroughputExecutor):  # type: ignore[misc]
    """Gives every app a barrier, whether it is Python or bash."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return super().submit(barrier(function), *args, **kwargs)


def staged_config(directory: str) -> parsl.Config:
    """Each worker pool runs in a mount of its own over `directory`, or in the script's if it is
    started there."""
    mount = shlex.join([
        "sh", "-c", UNLESS_MOUNTED, directory, "run", "--profile", "parsl",
        # No file here changes once it is written, and none is read before its app has ended.
        "--rule", "/in ttl=forever", "--rule", "in/** ttl=forever",
        "--rule", "/out ttl=forever", "--rule", "out/** inplace",
        directory, directory, "--"])
    executor = StagedExecutor(
        label="staged",
        address="127.0.0.1",
        launch_cmd=mount.replace("{", "{{").replace("}", "}}") + " " + DEFAULT_LAUNCH_CMD,
        max_workers_per_node=2,
        provider=LocalProvider(init_blocks=2, max_blocks=2),
    )
    return parsl.Config(executors=[executor], usage_tracking=0)


def join_in_bash(inputs: list[parsl.File], outputs: list[parsl.File], stderr: object) -> str:
    import shlex

    return f"cat {shlex.join(map(str, inputs))} > {shlex.quote(str(outputs[0]))}"


def join_in_python(inputs: list[parsl.File], outputs: list[parsl.File]) -> None:
    with open(outputs[0], "w") as output:
        for file in inputs:
            with open(file) as text:
                output.write(text.read())


def main(width: int) -> None:
    def one_round(app: Callable[..., Any], name: str, files: list[parsl.File],
                  **options: object) -> list[parsl.File]:
        return [app(inputs=[files[i % len(files)], files[(i + 1) % len(files)]],
                    outputs=[parsl.File(f"out/{name}-{i}")], **options).outputs[0]
                for i in range(width)]

    os.makedirs("out", exist_ok=True)
    directory = os.open("out", os.O_RDONLY)
    os.fsync(directory)  # a barrier: other nodes are about to write there
    os.close(directory)
    with parsl.load(staged_config(os.getcwd())):
        first = one_round(parsl.bash_app(join_in_bash), "first",
                          [parsl.File(f"in/{i}") for i in range(10)], stderr=parsl.AUTO_LOGNAME)
        for output in one_round(parsl.python_app(join_in_python), "second", first):
            output.result()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
