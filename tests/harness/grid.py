"""A certificate authority as the grid has them, with its hosts, users and proxies."""

import os
from pathlib import Path

from harness.commands import need, run

HOST = "subjectAltName=IP:127.0.0.1,DNS:localhost"
USER = "keyUsage=critical,digitalSignature,keyEncipherment"
PROXY = USER + "\nproxyCertInfo=critical,language:id-ppl-inheritAll"


class Authority:
    """`file` is its certificate, `directory` holds that under its hash, and `host` is a server's,
    with key.pem beside it. All share one RSA key: XRootD takes no other kind, and it is slow to
    make."""

    files = {}  # of the first one, which later tests take over

    def __init__(self, home):
        self.home, self.directory = home, home / "certificates"
        self.file, self.key, self.host, self.user = (home / f"{name}.pem"
                                                     for name in ("ca", "key", "host", "user"))
        self.directory.mkdir(parents=True)
        for name, text in self.files.items():
            (home / name).write_text(text)
        if not self.files:
            self.found()
            self.files.update({path.relative_to(home): path.read_text() for path in home.rglob("*")
                               if path.is_file()})

    def found(self):
        self.key.write_text(self.openssl("genrsa", "2048"))
        self.openssl("pkey", "-in", self.key, "-pubout", "-out", self.home / "public.pem")
        self.openssl("req", "-x509", "-key", self.key, "-subj", "/O=Grid/CN=CA", "-out", self.file)
        digest = self.openssl("x509", "-hash", "-noout", "-in", self.file).strip()
        (self.directory / f"{digest}.0").write_text(self.file.read_text())
        self.issue("host", "/O=Grid/CN=localhost", HOST, self.file)
        self.issue("user", "/O=Grid/CN=me", USER, self.file)

    def openssl(self, *words):
        return run(need("openssl"), *words).stdout

    def issue(self, name, subject, extensions, issuer, days=1):
        made, settings = self.home / f"{name}.pem", self.home / "extensions"
        settings.write_text(f"basicConstraints=CA:FALSE\n{extensions}\n")
        self.openssl("x509", "-new", "-force_pubkey", self.home / "public.pem", "-subj", subject,
                     "-extfile", settings, "-CA", issuer, "-CAkey", self.key, "-days", days,
                     "-out", made)
        return made

    def proxy(self, path, number=1, days=1):
        """Writes an RFC 3820 proxy as voms-proxy-init does. Its last common name is `number`."""
        leaf = self.issue("proxy", f"/O=Grid/CN=me/CN={number}", PROXY, self.user, days)
        fresh = Path(f"{path}.new")
        fresh.write_text(leaf.read_text() + self.key.read_text() + self.user.read_text())
        fresh.chmod(0o600)
        os.rename(fresh, path)
        return path
