"""An emulated machine with a distribution's kernel and no network device, driven over its serial
port. Its root is an archive of programs copied from this machine."""

import base64
import re
import shutil
import subprocess
from pathlib import Path

import pytest

INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/usr/local/bin:/bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mkdir /dev/shm; mount -t tmpfs tmpfs /dev/shm; ln -s /proc/self/fd /dev/fd
for module in $(cat /modules/order); do insmod /modules/$module 2>/dev/null; done
ip link set lo up
stty raw -echo
echo "@@ 0 "
while read -r script; do
    echo "$script" | base64 -d >/tmp/script
    rm -f /tmp/output
    bash -euo pipefail /tmp/script </dev/null >/tmp/output 2>&1
    echo "@@ $? $(base64 /tmp/output | tr -d '\\n')"
done
"""


def find(program, package):
    return shutil.which(program, path="/usr/sbin:/sbin:/usr/bin:/bin") or pytest.skip(
        f"needs the package {package}")


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def libraries_of(program):
    return re.findall(r"(/\S+) \(0x", output_of("ldd", program))


class Guest:
    """`kernel` is a directory that holds boot/vmlinuz-V and lib/modules/V."""

    def __init__(self, directory, kernel, modules, programs):
        images = sorted(Path(kernel).glob("boot/vmlinuz-*"))
        if not images:
            pytest.skip("needs the package linux-image-amd64, or GUEST_KERNEL")
        qemu = find("qemu-system-x86_64", "qemu-system-x86")
        self.root = directory / "root"
        for name in "bin dev etc modules proc run sys tmp usr/local/bin".split():
            (self.root / name).mkdir(parents=True)
        (self.root / "tmp").chmod(0o1777)
        shutil.copy(find("busybox", "busybox-static"), self.root / "bin")
        for program in find("bash", "bash"), *programs:
            self.add_program(program)
        self.add_modules(kernel, images[-1].name.removeprefix("vmlinuz-"), modules)
        (self.root / "init").write_text(INIT)
        (self.root / "init").chmod(0o755)
        subprocess.run("find . | bin/busybox cpio -o -H newc >../initramfs", shell=True, check=True,
                       cwd=self.root, stderr=subprocess.DEVNULL)
        self.process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", qemu, "-accel", "tcg", "-nic", "none", "-m", "1536",
             "-display", "none", "-no-reboot", "-serial", "stdio", "-kernel", images[-1],
             "-initrd", directory / "initramfs",
             "-append", "console=ttyS0 quiet loglevel=0 panic=-1 mitigations=off tsc=reliable"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, errors="replace")
        self.booted = False

    def add_program(self, program):
        shutil.copy(program, self.root / "usr/local/bin")
        libraries = libraries_of(program)
        # The C library loads the first when a thread is cancelled, and stagefs the second.
        for libc in [path for path in libraries if path.endswith("/libc.so.6")]:
            for name in "libgcc_s.so.1", "libarchive.so.13":
                library = libc.replace("libc.so.6", name)
                libraries += [library, *libraries_of(library)]
        for library in libraries:
            copy = self.root / library.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)

    def add_modules(self, kernel, version, modules):
        plan = output_of(find("modprobe", "kmod"), "--dirname", kernel, "--set-version", version,
                         "--show-depends", "--all", *modules)
        paths = dict.fromkeys(map(Path, re.findall(r"^insmod (\S+)", plan, re.MULTILINE)))
        for path in paths:
            shutil.copy(path, self.root / "modules")
        (self.root / "modules/order").write_text(" ".join(path.name for path in paths))

    def answer(self):
        seen = ""
        for line in self.process.stdout:
            if found := re.search(r"@@ (\d+) (\S*)", line):
                return int(found[1]), base64.b64decode(found[2]).decode(errors="replace")
            seen += line
        raise AssertionError(f"the guest has stopped: {seen}")

    def sh(self, script, status=0):
        """Runs a bash script that stops at its first failure, and returns all that it printed."""
        __tracebackhide__ = True
        if not self.booted:
            self.booted = self.answer()
        print(base64.b64encode(script.encode()).decode(), file=self.process.stdin, flush=True)
        try:
            code, output = self.answer()
        except BaseException:
            self.close()  # its late answer would be taken for the next script's
            raise
        assert code == status, f"exited {code}, not {status}: {script}\n{output}"
        return output

    def close(self):
        self.process.kill()
        self.process.wait()
