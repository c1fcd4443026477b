"""Real servers on loopback, each as a site: an origin that a test can also reach from behind.

A site has `url`, `options` (what a Driver or a mount needs to use it), and write(), read() and
files(), which do not pass through stagefs.
"""

import contextlib
import hashlib
import http.client
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.commands import missing, need, run, spawn, wait_until
from harness.dcache import Dcache
from harness.sandbox import TOOLS

KINDS = ["directory", "http", "https", "dav", "davs", "rclone", "apache", "xrootd", "redirector",
         "xrootd-http", "dcache", "dcache-http", "s3"]
SERVER_USER = "daemon"
S3_KEY, S3_SECRET = "test-access-key", "test-secret-0123456789"

NGINX = """
load_module /usr/lib/nginx/modules/ngx_http_dav_ext_module.so;
daemon off; master_process off; user root; pid nginx.pid; error_log error.log;
events {{}}
http {{
    log_format requests "$connection $request_method $status $uri";
    access_log access.log requests;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    client_max_body_size 0;
    server {{ listen 127.0.0.1:{port} {tls}; root {root}; {settings} }}
}}
"""
NGINX_DAV = "dav_methods PUT DELETE MKCOL MOVE; dav_ext_methods PROPFIND OPTIONS;"

APACHE_MODULES = ["mpm_event", "authz_core", "dir", "dav", "dav_fs"]
APACHE = """
ServerName 127.0.0.1
Listen 127.0.0.1:{port}
User {user}
Group {user}
PidFile pid
ErrorLog error.log
DefaultRuntimeDir .
DocumentRoot export
DavLockDB locks
<Location />
    Dav On
</Location>
"""

XROOTD = """
all.export /
all.adminpath {home}
all.pidpath {home}
oss.localroot {home}/export
xrd.network nodnr
xrd.port {port}
xrd.protocol XrdHttp:{port} libXrdHttp.so
"""


def listen(start):
    """Calls start(port) until its process listens there: another test may take a free port."""
    for _ in range(5):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        process = start(port)
        wait_until(lambda: process.poll() is not None or listens(process.pid, port), "the server")
        if process.poll() is None:
            return process, port
    raise AssertionError(f"{process.args} does not start")


def listens(pid, port):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    sockets = {f"socket:[{row[9]}]" for row in rows
               if row[1] == f"0100007F:{port:04X}" and row[3] == "0A"}
    with contextlib.suppress(OSError):
        return any(os.readlink(fd) in sockets for fd in Path(f"/proc/{pid}/fd").iterdir())


def make_certificate(directory, address="127.0.0.1"):
    run(need("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt",
        "ec_paramgen_curve:prime256v1", "-nodes", "-subj", "/CN=test", "-addext",
        f"subjectAltName=IP:{address}", "-keyout", directory / "key.pem", "-out",
        directory / "certificate.pem")
    return directory / "certificate.pem"


class Directory:
    """A directory as an origin, and the base of the servers that export one."""

    def __init__(self):
        self.home = Path(tempfile.mkdtemp(dir=os.getcwd()))
        self.root = self.home / "export" / "the top"
        self.root.mkdir(parents=True)
        self.url, self.options = str(self.root), {}
        self.clock = itertools.count(1_600_000_000, 10)

    def write(self, path, data):
        """Replaces a file, with a new second as its mtime: HTTP tells no finer ones."""
        file = self.home / "new"
        file.write_bytes(data)
        os.utime(file, (next(self.clock),) * 2)
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        file.rename(self.root / path)

    def write_many(self, directory, count):
        for number in range(count):
            self.write(f"{directory}/{number}", b"x")

    def read(self, path):
        return (self.root / path).read_bytes()

    def files(self):
        return {str(path.relative_to(self.root)) for path in self.root.rglob("*")
                if not path.is_dir()}


class Nginx(Directory):
    def __init__(self, scheme="http", settings=None):
        super().__init__()
        tls = scheme in ("https", "davs")
        if settings is None:
            settings = NGINX_DAV if scheme.startswith("dav") else "autoindex on;"
        if tls:
            self.options["ca_file"] = make_certificate(self.home)
            settings += "ssl_certificate certificate.pem; ssl_certificate_key key.pem;"
        if not os.path.exists(NGINX.split()[1].rstrip(";")):
            missing("needs nginx (packages nginx-light and libnginx-mod-http-dav-ext)")

        def start(port):
            (self.home / "nginx.conf").write_text(NGINX.format(
                port=port, tls="ssl" if tls else "", root=self.root.parent, settings=settings))
            return spawn("nginx", "-p", self.home, "-c", "nginx.conf", "-e", "error.log")

        self.process, self.port = listen(start)
        self.url = f"{scheme}://127.0.0.1:{self.port}/the%20top"

    def requests(self):
        """[(connection, method, status, path)]"""
        return [line.split(" ", 3) for line in (self.home / "access.log").read_text().splitlines()]


class Unprivileged(Directory):
    """The base of the servers that refuse to run as root."""

    def __init__(self):
        super().__init__()
        self.home.chmod(0o755)
        for directory in self.home, self.root.parent, self.root:
            shutil.chown(directory, SERVER_USER)

    def write(self, path, data):
        super().write(path, data)
        for each in Path(path), *Path(path).parents:
            shutil.chown(self.root / each, SERVER_USER)


class Apache(Unprivileged):
    def __init__(self):
        super().__init__()
        modules = "".join(f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so\n"
                          for name in APACHE_MODULES)

        def start(port):
            (self.home / "conf").write_text(modules + APACHE.format(port=port, user=SERVER_USER))
            return spawn(need("apache2", "apache2-bin"), "-X", "-d", self.home, "-f", "conf")

        self.process, self.port = listen(start)
        self.url = f"dav://127.0.0.1:{self.port}/the%20top"


class Xrootd(Unprivileged):
    """With `redirector`, `url` is that of a second server, which passes every request on."""

    def __init__(self, scheme="dav", settings="", redirector=False):
        super().__init__()
        self.port = self.data_port = self.start("data", settings)
        if redirector:
            to = f"xrootd.redirect 127.0.0.1:{self.data_port}"
            self.port = self.start("redirector", f"{settings}\n{to} dirlist mkdir mv rm rmdir stat"
                                   f"\n{to} /\nhttp.desthttps {'yes' if 's' in scheme else 'no'}")
        self.url = f"{scheme}://127.0.0.1:{self.port}/the%20top"

    def start(self, name, settings):
        """It has no setting for its address, but takes a socket as from systemd."""
        program, log = need("xrootd", "xrootd-server"), self.home / f"{name}.log"
        with socket.create_server(("127.0.0.1", 0)) as door, open(log, "w") as output:
            port = door.getsockname()[1]
            (self.home / f"{name}.cfg").write_text(
                XROOTD.format(home=self.home, port=port) + settings + "\n")
            process = spawn("sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null',
                            "sh", program, "-I", "v4", "-n", name, "-c", f"{name}.cfg",
                            user=SERVER_USER, cwd=self.home, stdin=door, stderr=output)
        wait_until(lambda: process.poll() is not None
                   or f":{port} initialization completed" in log.read_text(), "XRootD")
        assert process.poll() is None, log.read_text()
        return port


class ScriptedDcache(Directory):
    def __init__(self, scheme="dav"):
        super().__init__()
        if "s" in scheme:
            self.options["ca_file"] = make_certificate(self.home)
        self.server = Dcache(self.root.parent, self.options.get("ca_file"))
        self.port = self.server.door.port
        self.url = f"{scheme}://127.0.0.1:{self.port}/the%20top"

    def stop(self):
        self.server.door.stop()
        self.server.pool.stop()


class Rclone(Directory):
    """`rclone serve webdav`, which has no update check and reports nothing."""

    def __init__(self):
        super().__init__()
        self.process, self.port = listen(lambda port: spawn(
            need("rclone"), "serve", "webdav", "--config=", "--log-file", self.home / "log",
            f"--addr=127.0.0.1:{port}", self.root.parent))
        self.url = f"dav://127.0.0.1:{self.port}/the%20top"

    def send(self, method, path, data=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, "/the%20top/" + urllib.parse.quote(path), data,
                               {"X-OC-Mtime": next(self.clock)})
            return connection.getresponse().status

    def write(self, path, data):
        """Through the server, which caches what it has listed."""
        for parent in reversed(Path(path).parents[:-1]):
            self.send("MKCOL", str(parent))
        assert self.send("PUT", path, data) == 201

    def write_many(self, directory, count):
        self.send("MKCOL", directory)
        for number in range(count):
            self.send("PUT", f"{directory}/{number}", b"x")


def s3_environment(port):
    return {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_ACCESS_KEY_ID": S3_KEY,
            "AWS_SECRET_ACCESS_KEY": S3_SECRET}


class Bucket:
    """A new bucket on the MinIO server, reached from behind with the curl command."""

    def __init__(self, port):
        self.port = port
        self.name = f"bucket-{os.urandom(6).hex()}"
        self.url, self.prefix = f"s3://{self.name}/the top", "the top/"
        self.options = {"env": s3_environment(port)}
        self.request("PUT", "")

    def request(self, method, target, data=None, headers=(), options=()):
        return run(
            need("curl"), "-sS", "--fail-with-body", "-X", method, "--aws-sigv4",
            "aws:amz:us-east-1:s3", "--user", f"{S3_KEY}:{S3_SECRET}", *options,
            "-H", f"x-amz-content-sha256: {hashlib.sha256(data or b'').hexdigest()}",
            *(word for header in headers for word in ("-H", header)),
            *(() if data is None else ("--data-binary", "@-")),
            f"http://127.0.0.1:{self.port}/{self.name}/{target}", input=data, text=False).stdout

    def key(self, path):
        return urllib.parse.quote(self.prefix + path)

    def write(self, path, data, *headers):
        self.request("PUT", self.key(path), data, headers)

    def write_many(self, directory, count):
        self.request("PUT", f"{self.key(directory)}/[0-{count - 1}]", b"x", options=["--parallel"])

    def read(self, path):
        return self.request("GET", self.key(path))

    def find(self, query, element):
        answer = ElementTree.fromstring(self.request("GET", query))
        return [each.text for each in answer.iterfind(f".//{{*}}{element}")]

    def keys(self):
        return {urllib.parse.unquote_plus(key).removeprefix(self.prefix)
                for key in self.find("?encoding-type=url&list-type=2", "Key")}

    def files(self):
        return {key for key in self.keys() if key and not key.endswith("/")}

    def unfinished_uploads(self, path):
        return self.find(f"?prefix={self.key(path).replace('/', '%2F')}&uploads=", "UploadId")


def ready(url):
    with contextlib.suppress(OSError):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).status == 200


@pytest.fixture(scope="session")
def minio(pytestconfig):
    """The port of an S3 server, which outlives each test because it is slow to start."""
    if "HAVE_S3 1" not in (pytestconfig.option.build / "config.h").read_text():
        missing("needs a build with S3 (libcurl 7.87)")
    program = (shutil.which("minio") or next(TOOLS.glob("*/bin/minio"), None)
               or missing("needs minio (minio-server from conda-forge; see .ci/packages-conda)"))
    with tempfile.TemporaryDirectory() as home:
        # No update check, no console and no reports: it talks to nobody but the tests.
        env = {"HOME": home, "PATH": os.defpath, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off",
               "MINIO_CALLHOME_ENABLE": "off", "MINIO_ROOT_USER": S3_KEY,
               "MINIO_ROOT_PASSWORD": S3_SECRET}
        # Its data is on a tmpfs of its own, which ends with it.
        process, port = listen(lambda port: subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", "unshare", "--mount", "sh", "-ec",
             'mount -t tmpfs tmpfs "$HOME"; exec "$0" "$@" "$HOME/data"', program, "server",
             "--quiet", "--address", f"127.0.0.1:{port}"], env=env, stdin=subprocess.DEVNULL))
        wait_until(lambda: ready(f"http://127.0.0.1:{port}/minio/health/cluster"), "MinIO")
        yield port
        process.kill()
        process.wait()


@pytest.fixture
def bucket(minio):
    return Bucket(minio)


@pytest.fixture(scope="session")
def kind(request):
    """One of KINDS, given by indirect parametrization, and a function that makes such a site."""
    if request.param == "s3":
        port = request.getfixturevalue("minio")
        return "s3", lambda: Bucket(port)
    makers = {"directory": Directory, "rclone": Rclone, "apache": Apache, "xrootd": Xrootd,
              "redirector": lambda: Xrootd(redirector=True), "xrootd-http": lambda: Xrootd("http"),
              "dcache": ScriptedDcache, "dcache-http": lambda: ScriptedDcache("http")}
    return request.param, makers.get(request.param, lambda: Nginx(request.param))


@pytest.fixture
def site(kind):
    made = kind[1]()
    made.kind = kind[0]
    yield made
    if isinstance(made, ScriptedDcache):
        made.stop()


def slowly(*kinds):
    """Kinds for on(), where the test is to run only with --slow."""
    return [pytest.param(each, marks=pytest.mark.slow) for each in kinds]


def on(*kinds):
    """Runs a test with `site` as each of these kinds."""
    return pytest.mark.parametrize("kind", kinds, indirect=True)
