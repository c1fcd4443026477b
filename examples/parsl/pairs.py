"""Parsl on stagefs: `python pairs.py [WIDTH]`, in a shared directory that holds in/0 to in/9.

For a cluster, replace LocalProvider with the site's provider, and the address with one that the
nodes can reach.
"""

import os
import shlex
import sys

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.executors.high_throughput.executor import DEFAULT_LAUNCH_CMD
from parsl.providers import LocalProvider


def staged_config(directory: str) -> parsl.Config:
    """Each worker pool runs in a mount of its own over `directory`."""
    mount = shlex.join(["stagefs", "run", "--profile", "parsl", directory, directory, "--"])
    executor = HighThroughputExecutor(
        label="staged",
        address="127.0.0.1",
        launch_cmd=mount.replace("{", "{{").replace("}", "}}") + " " + DEFAULT_LAUNCH_CMD,
        max_workers_per_node=2,
        provider=LocalProvider(init_blocks=2, max_blocks=2),
    )
    return parsl.Config(executors=[executor], usage_tracking=0)


def concatenate(inputs: list[parsl.File], outputs: list[parsl.File], stderr: object) -> str:
    import shlex

    script = f"cat {shlex.join(map(str, inputs))} > {shlex.quote(str(outputs[0]))}"
    # The app sees what other nodes have flushed, and ends once its own files are at the origin.
    return shlex.join(["stagefs-bash", "-c", script])


def main(width: int) -> None:
    app = parsl.bash_app(concatenate)

    def one_round(name: str, files: list[parsl.File]) -> list[parsl.File]:
        return [app(inputs=[files[i % len(files)], files[(i + 1) % len(files)]],
                    outputs=[parsl.File(f"out/{name}-{i}")],
                    stderr=parsl.AUTO_LOGNAME).outputs[0] for i in range(width)]

    os.makedirs("out", exist_ok=True)
    with parsl.load(staged_config(os.getcwd())):
        first = one_round("first", [parsl.File(f"in/{i}") for i in range(10)])
        for output in one_round("second", first):
            output.result()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
