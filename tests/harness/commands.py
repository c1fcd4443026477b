"""Running programs, and waiting for conditions."""

import contextlib
import os
import pickle
import pwd
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from harness.stalls import stall

SOURCE = Path(__file__).resolve().parents[2]

# Two ordinary accounts that every system has.
USER, OTHER_USER = "nobody", "daemon"

CLOCK_REALTIME_COARSE = 5


def spawn(*command, user=None, node=None, cwd=None, env=None, **popen):
    """Starts a program, as `user` and on `node` if given. `env` adds to the environment, and a
    value of None removes a variable. Pipes carry text unless text=False."""
    prefix = []
    if node:
        prefix += node.enter()
    if user:
        account = pwd.getpwnam(user)
        prefix += ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}",
                   "--init-groups"]
    if cwd:
        # Entered last, so that it is the node's directory, and with the user's permissions.
        prefix += ["env", "--chdir", cwd]
    merged = {**os.environ, **({"PWD": cwd} if cwd else {}), **(env or {})}
    popen.setdefault("stdin", subprocess.DEVNULL)
    if popen.setdefault("text", True):
        popen.setdefault("errors", "surrogateescape")
    words = [word if isinstance(word, bytes) else str(word) for word in (*prefix, *command)]
    stall()
    return subprocess.Popen(
        words, env={name: str(value) for name, value in merged.items() if value is not None},
        **popen)


def run(*command, status=0, input=None, **options):
    """Runs a program to its end and asserts its exit status (None: any). Takes spawn's options."""
    __tracebackhide__ = True
    if input is not None:
        options["stdin"] = subprocess.PIPE
    child = spawn(*command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options})
    stdout, stderr = child.communicate(input)
    if status is not None and child.returncode != status:
        raise AssertionError(f"{shlex.join(map(str, command))} exited {child.returncode}, not "
                             f"{status}\nstdout: {stdout}\nstderr: {stderr}")
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)


def stagefs(*arguments, **options):
    __tracebackhide__ = True
    return run("stagefs", *arguments, **options)


def sh(script, **options):
    """Runs a bash script that stops at its first failure."""
    __tracebackhide__ = True
    return run("bash", "-euo", "pipefail", "-c", script, **options)


def as_user(user, function, *arguments):
    """Calls `function` in a child that is `user`; returns its result or raises its exception."""
    account = pwd.getpwnam(user)
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.initgroups(user, account.pw_gid)
            os.setgid(account.pw_gid)
            os.setuid(account.pw_uid)
            try:
                outcome = function(*arguments), None
            except Exception as error:
                outcome = None, error
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        result, error = pickle.load(pipe)
    os.waitpid(child, 0)
    if error:
        raise error
    return result


@contextlib.contextmanager
def fails_with(*errors):
    """Asserts that the block raises OSError with one of these errnos."""
    __tracebackhide__ = True
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno in errors, f"failed with the wrong error: {caught.value}"


def wait_until(condition, what=None, timeout=60):
    """Polls until `condition()` is true, and returns its value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what or 'a condition'}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def next_tick():
    """Returns once files get later times than any has now: their clock moves in steps."""
    now = time.time_ns()
    wait_until(lambda: time.clock_gettime_ns(CLOCK_REALTIME_COARSE) > now, "the clock")


def alive(pid):
    """Whether any thread of a process still runs; a zombie does not count."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return "State:\tZ" not in status or "Threads:\t1\n" not in status


def missing(reason):
    """Skips for want of something that CI installs; in CI that is a failure."""
    __tracebackhide__ = True
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must provide this: {reason}")
    pytest.skip(reason)


def need(program, package=None):
    """The path of a program that CI installs."""
    __tracebackhide__ = True
    return shutil.which(program) or missing(f"needs {program} (package {package or program})")
