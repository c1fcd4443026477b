"""Fixtures for the tests of remote origins."""

import os

import pytest

from harness import missing
from harness.driver import Driver
from harness.scripted import Scripted
from harness.servers import bucket, kind, minio, site  # noqa: F401


@pytest.fixture(autouse=True)
def remote_build(build, monkeypatch):
    if "HAVE_REMOTE 1" not in (build / "config.h").read_text():
        missing("needs a build with remote origins")
    # Whatever a test forgets, no request for s3:// leaves this machine.
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:0")
    for name in [name for name in os.environ if name.startswith(("BEARER_TOKEN", "X509_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def connect():
    """connect(location, **options) returns a Driver, which must end cleanly."""
    drivers = []

    def new(location, **options):
        drivers.append(Driver(location, **options))
        return drivers[-1]

    yield new
    for driver in drivers:
        driver.close()


@pytest.fixture
def remote(site, connect):  # noqa: F811
    """The site, through the origin interface."""
    return connect(site.url, **site.options)


@pytest.fixture
def serve():
    """serve(script) returns a Scripted server."""
    servers = []

    def new(script, **options):
        servers.append(Scripted(script, **options))
        return servers[-1]

    yield new
    for server in servers:
        server.stop()
