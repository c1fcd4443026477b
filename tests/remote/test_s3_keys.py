"""Where S3 keys come from, and their renewal. A scripted server refuses the keys that a test
names, as AWS does expired ones."""

import itertools
import json
import os
import re
import shlex
import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from harness import USER, run, stagefs, wait_until
from harness.driver import Driver, fails
from harness.servers import S3_KEY, S3_SECRET, make_certificate

pytestmark = pytest.mark.once

SECRET = "very/secret+key"
FROM_PROFILE = {"AWS_ENDPOINT_URL": None}


def signer(headers):
    """(key, region, token), or None."""
    found = re.search(r"Credential=(.*?)/\d+/(.*?)/", headers.get("Authorization", ""))
    return found and (found[1], found[2], headers["x-amz-security-token"])


def any_bucket(request):
    if "list-type" in request.path:
        return request.reply(200, b"<ListBucketResult/>")
    request.file(b"data")


@pytest.fixture
def server(serve, monkeypatch, minio):
    """It is the endpoint. Keys in `expired` are refused; the rest goes to `behind`."""
    def script(request):
        if (signer(request.headers) or [None])[0] in made.expired:
            return request.reply(400, b"<Error><Code>ExpiredToken</Code></Error>")
        made.behind(request)

    made = serve(script)
    made.expired, made.behind = set(), any_bucket
    made.signer = lambda: signer(made.seen[-1][2])
    monkeypatch.setenv("AWS_ENDPOINT_URL", made.url)
    # A test that unsets the endpoint still reaches nothing but loopback.
    monkeypatch.setenv("https_proxy", made.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return made


def save(**files):
    Path(".aws").mkdir(exist_ok=True)
    for name, text in files.items():
        Path(".aws", name).write_bytes(text.encode() if isinstance(text, str) else text)


def keys(key, secret=SECRET):
    return f"aws_access_key_id = {key}\naws_secret_access_key = {secret}\n"


def program(body):
    """A setting that runs this shell script, which counts its runs in `runs`."""
    path = Path("get keys").absolute()
    path.write_text(f"#!/bin/bash\ncd {shlex.quote(os.getcwd())}\necho >>runs\n{body}\n")
    path.chmod(0o755)
    return f'credential_process = "{path}"'


def answer(key, seconds=None, **more):
    """Sets what program("cat answer") gives."""
    if seconds:
        zone = timezone(timedelta(hours=7))
        more["Expiration"] = (datetime.now(zone) + timedelta(seconds=seconds)).isoformat()
    Path("answer").write_text(json.dumps(
        {"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET, **more}))


def runs():
    return len(Path("runs").read_text())


def test_precedence_is_that_of_the_aws_cli(server, connect):
    def used(**env):
        connect("s3://b", env=env)
        return server.signer()

    assert used() is None
    config = f"[default]\nregion = r1\n{keys('config')}[profile 'a b']\n{keys('ab')}"
    save(config=config)
    assert used() == ("config", "r1", None)
    answer("process", SessionToken="t")
    save(config=config.replace("region", program("cat answer") + "\nregion"))
    assert used() == ("process", "r1", "t")
    save(credentials=f"[default]\n{keys('file')}aws_session_token = u\nregion = r2\n")
    assert used() == ("file", "r2", "u")
    assert used(AWS_PROFILE="a b") == used(AWS_DEFAULT_PROFILE="a b") == ("ab", "us-east-1", None)
    assert used(AWS_PROFILE="a b", AWS_ACCESS_KEY_ID="env", AWS_SECRET_ACCESS_KEY="s",
                AWS_DEFAULT_REGION="r3") == ("env", "r3", None)
    save(other=f"[default]\n{keys('other')}")
    assert used(AWS_SHARED_CREDENTIALS_FILE="~/.aws/other") == ("other", "r1", None)
    assert used(AWS_CONFIG_FILE=".aws/other", AWS_SHARED_CREDENTIALS_FILE="/dev/null")[0] == "other"
    assert runs() == 1


@pytest.mark.parametrize("config", [
    "endpoint_url = GOOD",
    "endpoint_url = GOOD/bad\nservices = s\n[services s]\nsts =\n  endpoint_url = GOOD/bad\n"
    "s3 =\n  endpoint_url = GOOD\n",
    "s3 =\n  endpoint_url = GOOD\ns3api =\n  endpoint_url = GOOD/bad",
])
def test_a_profile_names_the_server(server, connect, config):
    save(config="[default]\n" + config.replace("GOOD", server.url))
    assert connect("s3://b", env=FROM_PROFILE).name == f"s3://b?endpoint={server.url}"
    assert connect("s3://b", env={"AWS_ENDPOINT_URL": server.url + "/x"}).name.endswith("/x")


def test_a_profile_names_the_certificate_authority(server, serve, connect, work):
    secure = serve(any_bucket, certificate=make_certificate(work))
    save(config="[default]\nca_bundle = ~/certificate.pem")
    assert connect(f"s3://b?endpoint={secure.url}").read("f") == b"data"


@pytest.mark.parametrize("text", [
    "\ufeff[default]\r\naws_access_key_id = k\r\naws_secret_access_key = s\r\nregion = r\r\n",
    "[default]\raws_access_key_id=k\raws_secret_access_key=s\rregion=r",
    "# mine\n\n [ default ] ; x\n\tAWS_ACCESS_KEY_ID\t: k \n\t\taws_secret_access_key = s\n"
    "Region = r # near\n",
    "[DEFAULT]\nregion = r\n[default]\naws_access_key_id = \"k\"\naws_secret_access_key = 's'\n",
    "# caf\udce9\n[default]\naws_session_token =\n" + keys("k") + "region = r\n",
], ids=["windows", "mac", "typed", "quoted", "latin"])
def test_files_as_people_save_them(server, connect, text):
    save(credentials=os.fsencode(text))
    connect("s3://b")
    assert server.signer() == ("k", "r", None)


@pytest.mark.parametrize("config, message", [
    ("[p]\n" + keys("k"), r"no AWS profile 'p'; write \[profile p\] in"),
    (keys("k"), "config, line 1: a setting comes before any section"),
    (f"[profile p]\r\n\r\n{SECRET}\r\n", "config, line 3: it is neither"),
    ("[profile p]\n" + keys("k") + keys("l"), "line 4: .* another value already"),
    ("[profile p]\n".encode("utf-16"), "UTF-16"),
    ("[profile p]\naws_access_key_id = k", "needs both"),
    ("[profile p]\n" + keys("k\u00a0"), "not ASCII"),
    ("[profile p]\nsso_session = s", "by SSO.*export-credentials --profile p'"),
    ("[profile p]\nrole_arn = r\nsource_profile = p\n" + keys("k"), "assuming a role"),
    ("[profile p]\ncredential_process = 'a", "closing quote"),
], ids=itertools.count())
def test_a_bad_profile_names_its_cause(server, config, message):
    save(config=config)
    with fails("EINVAL", message) as caught:
        Driver("s3://b", env={"AWS_PROFILE": "p"})
    assert SECRET not in str(caught.value) and not server.seen


def test_an_unsupported_default_profile_leaves_public_buckets_open(server, connect):
    save(config="[default]\nsso_session = s")
    s3 = connect("s3://b")
    server.behind = lambda request: request.reply(403)
    with fails("EACCES", "by SSO"):
        s3.list()


def test_a_command_is_split_without_a_shell_and_may_leave_an_agent(server, connect):
    answer("k")
    command = program('printf "<%s>" "$@" >words; sleep 100 & cat answer')
    save(config=f"[default]\n{command} 'a \"b' \"c\\\"\\d\" e\\ f ''\n  $HOME;x=# *\n")
    connect("s3://b")
    assert Path("words").read_text() == '<a "b><c"\\d><e f><><$HOME;x=#><*>'


@pytest.mark.parametrize("body, message", [
    ("cat answer; cat answer >&2; exit 3", "exited with 3"),
    ("echo Welcome; cat answer", "one JSON object"),
    ("sed s/1/2/ answer", '"Version": 1'),
    ("sed s/AccessKeyId/Id/ answer", "must give AccessKeyId"),
    ("sed 's/^{/{\"Expiration\": \"soon\",/' answer", "its Expiration as in"),
    ("exec ./missing", "cannot be run"),
    ("yes", "printed more than 64"),
    ("sleep 100", "did not end within 200ms"),
], ids=itertools.count())
def test_a_failed_command_names_its_cause_and_no_secret(server, body, message):
    answer("k")
    save(config=f"[default]\n{program(body)} --password {SECRET}")
    env = {"STAGEFS_CREDENTIAL_TIMEOUT": "200ms"} if "sleep" in body else {}
    with fails("EACCES", rf"config \(.*get keys\) .*{message}") as caught:
        Driver("s3://b", env=env)
    assert SECRET not in str(caught.value) and not server.seen


def test_root_runs_no_command_from_a_users_file(server):
    save(config=f"[default]\n{program('true')}")
    shutil.chown(".aws/config", USER)
    with fails("EACCES", "another user can change"):
        Driver("s3://b")
    assert not Path("runs").exists()


def test_a_mount_for_a_user_gives_the_command_nothing_of_roots(server, work):
    answer("first")
    facts = "(id -un; umask; grep CapEff /proc/self/status; ls /proc/self/fd; echo $ROOTS) >facts"
    save(config=f"[default]\n{program(facts + '; cat answer')}")
    Path("point").mkdir()
    shutil.chown("point", USER)
    stagefs("mount", "--user", USER, "s3://b", "point",
            env={"AWS_CONFIG_FILE": ".aws/config", "ROOTS": "x"})
    answer("second")
    server.expired.add("first")
    assert run("cat", "point/f", user=USER).stdout == "data"
    stagefs("umount", "point")
    assert Path("facts").read_text().split() == [USER, "0077", "CapEff:", "0" * 16, *"0123"]


def test_keys_may_not_lie_in_the_mount_point(server):
    save(credentials=f"[default]\n{keys('k')}")
    assert "lies in the mount point" in stagefs("mount", "s3://b", ".aws", status=1).stderr


def test_keys_are_renewed_before_they_expire(server, connect):
    answer("first", 1)
    save(config=f"[default]\n{program('cat answer')}")
    s3 = connect("s3://b")
    answer("second", 3600)
    wait_until(lambda: s3.stat("f") and server.signer()[0] == "second", "the renewal")
    before = runs()
    s3.stat("f")
    assert runs() == before


@pytest.mark.parametrize("call", ["stat", "list", "read"])
def test_refused_keys_are_renewed_unnoticed(server, connect, call):
    answer("first")
    save(config=f"[default]\n{program('cat answer')}")
    s3 = connect("s3://b")
    arguments = {"stat": ["f"], "list": [], "read": ["f", 0, 4, s3.stat("f")]}
    answer("second")
    server.expired.add("first")
    getattr(s3, call)(*arguments[call])
    assert server.signer()[0] == "second" and runs() == 2


@pytest.mark.concurrent
def test_many_requests_share_one_renewal(server, mount):
    answer("first")
    save(config=f"[default]\n{program('cat answer')}")
    staged = mount(origin="s3://b")
    answer("second")
    server.expired.add("first")
    assert staged.sh("seq 16 | xargs -P16 -n1 cat").stdout == "data" * 16
    assert runs() == 2


def test_a_command_that_fails_is_named_and_not_stormed(server, connect):
    answer("first")
    save(config=f"[default]\n{program('cat answer')}")
    s3 = connect("s3://b")
    Path("answer").unlink()
    server.expired.add("first")
    began = datetime.now()
    for _ in range(10):
        with fails("EKEYEXPIRED", "keys have expired: the credential_process .* exited with 1"):
            s3.stat("f")
    assert runs() <= 2 + (datetime.now() - began).seconds // 5
    assert s3.log().count("cannot renew") == 1


def test_the_bare_400_of_a_head_is_explained(server, connect):
    s3 = connect("s3://b", env={"AWS_ACCESS_KEY_ID": "k", "AWS_SECRET_ACCESS_KEY": SECRET})
    server.once("HEAD", lambda request: request.reply(400))
    with fails("EINVAL", "^HTTP 400$"):
        s3.stat("f")
    server.expired.add("k")
    with fails("EKEYEXPIRED", "ExpiredToken; the S3 keys have expired: .*stagefs recover"):
        s3.stat("f")


def test_data_stays_on_the_node_until_the_file_has_new_keys(server, bucket, mount):
    save(credentials=f"[default]\n{keys('old')}")
    server.behind = lambda request: (any_bucket(request) if "list-type" in request.path
                                     else request.reply(404))
    staged = mount(origin=bucket.url, flush_delay="1h")
    (staged / "f").write_text("result")
    server.expired.add("old")
    assert re.search("f: .*keys have expired: write new ones .*/.aws/credentials",
                     staged.sync(status=1).stderr)
    save(credentials="")
    assert "has no keys now" in staged.sync(status=1).stderr
    server.behind = lambda request: request.forward(bucket.port)
    save(credentials=f"[default]\n{keys(S3_KEY, S3_SECRET)}")
    staged.sync()
    assert bucket.read("f") == b"result" and SECRET not in staged.log()


def test_keys_from_the_environment_are_replaced_by_recovering(server, bucket, mount):
    server.behind = lambda request: request.forward(bucket.port)
    env = {"AWS_ACCESS_KEY_ID": S3_KEY, "AWS_SECRET_ACCESS_KEY": S3_SECRET}
    bucket.write("input", b"data")
    staged = mount(origin=bucket.url, flush_delay="1h", env=env)
    (staged / "f").write_text("result")
    server.expired.add(S3_KEY)
    with fails("EKEYEXPIRED"):
        (staged / "input").read_text()
    assert "umount --force" in staged.sync(status=1).stderr
    staged.umount("--force", status=None)
    server.expired.clear()
    stagefs("recover", "--state", staged.state, env=env)
    assert bucket.read("f") == b"result"


def test_a_manifest_and_packs_use_the_profile(server, bucket, mount, work):
    server.behind = lambda request: request.forward(bucket.port)
    answer(S3_KEY, SecretAccessKey=S3_SECRET)
    save(config=f"[profile p]\nendpoint_url = {server.url}\n{program('cat answer')}")
    env = {**FROM_PROFILE, "AWS_PROFILE": "p"}
    bucket.write("d/f", b"member")
    (work / "inputs").write_text(f"in,{bucket.url}/d/f\n")
    assert (mount(inputs=work / "inputs", env=env) / "in").read_text() == "member"
    stagefs("pack", "--remove", f"{bucket.url}/d", env=env)
    assert "d/f" not in bucket.files()
    assert (mount(origin=bucket.url, rule="d/** pack", env=env) / "d/f").read_text() == "member"
