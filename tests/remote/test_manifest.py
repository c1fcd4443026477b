"""--inputs: reading a manifest, and the origin that it makes."""

import hashlib
import os
from stat import S_IFDIR, S_IFMT, S_IFREG

import pytest

from harness import random_bytes
from harness.driver import Driver, fails
from harness.servers import KINDS, Nginx, on

pytestmark = pytest.mark.once

DATA = random_bytes(1_200_000)
SUM = hashlib.sha256(DATA).hexdigest()
EMPTY_SUM = hashlib.sha256().hexdigest()


@pytest.fixture
def over(connect, work, origin):
    """over(text) is the directory `origin` under that manifest."""
    def new(text, location=origin, **options):
        (work / "inputs").write_bytes(text if isinstance(text, bytes) else text.encode())
        return connect(location, inputs="inputs", **options)
    return new


@pytest.fixture
def server(serve):
    return serve(lambda request: request.file(DATA))


@pytest.mark.parametrize("form", [
    "d/a b\t{url}\t{size}\t{sum}\nplain\t{url}\n",
    "d/a b,{url},{size},{sum}\nplain,{url},,",
    "\ufeffpath,url,size,sha256\r\nd/a b,{url},{size},{sum}\r\n\r\n,,,\r\nplain,{url},,\r\n",
    "Path;URL;Size (bytes);SHA-256\rd/a b;{url};{size};{SUM}\rplain;{url};;\r",
    'sep=,\n"path","url","size","sha256"\n"d/a b","{url}","{size}","{sum}"\n"plain","{url}","",""',
    "# inputs, run 17\n\n ./d//a b , {url} , {size} , sha256:{sum} \nplain,{url},-,-\n",
    ",sha256,note,source,bytes,name\n0,{sum},\"x, y\",{url},{size}.0,d/a b\n1,,,{url},,plain\n",
    '"d/a b"   {url}  {sum}  {size}\nplain {url}\n',
])
def test_forms_read_alike(over, server, form):
    inputs = over(form.format(url=f"{server.url}/f", size=len(DATA), sum=SUM, SUM=SUM.upper()))
    assert set(inputs.list()) == {"d", "plain"}
    [(name, (_, st))] = inputs.list("d").items()
    assert (name, st["size"], st["whole"]) == ("a b", len(DATA), True)
    assert not server.seen
    assert inputs.read("d/a b") == inputs.read("plain") == DATA
    assert not inputs.stat("plain")["whole"]


def test_quotes_keep_separators(over, work):
    (work / "x,y").write_text("data")
    assert over(f'"a,""b""","{work}/x,y"\n').read('a,"b"') == b"data"


@pytest.mark.parametrize("row, message", [
    ("../up,/f", "the path '../up' leaves the mount"),
    ("a/../../up,/f", "leaves the mount"),
    ("/absolute,/f", "leaves the mount"),
    ("./d//first,/g", "'d/first' is a duplicate of line 2"),
    ("d,/f", "line 2 need 'd' as both a file and a directory"),
    ("d/first/x,/f", "line 2 need 'first' as both"),
    ("e/,/f", "names no file"),
    (",/f", "names no file"),
    ("n" * 256 + ",/f", "longer than 255 bytes"),
    ("n/" * 3000 + "n,/f", "longer than 4095 bytes"),
    ("n" * 20000, "line is longer than"),
    ("a", "no URL or absolute path"),
    ("a\t/f", "no URL or absolute path"),
    ("a,relative", "no URL or absolute path"),
    ("a,ftp://127.0.0.1/f", "'ftp://' cannot be fetched"),
    ("a,http://me:pw@127.0.0.1/f", "holds a user name"),
    ("a,http://127.0.0.1:port/f", "malformed"),
    ("a,s3://bucket", "names no object"),
    ("http://127.0.0.1/f,a", "a URL stands in place of the path"),
    ("a,/f,1.2E+06", "not a plain number"),
    ("a,/f,1.000", "not a plain number"),
    ("a,/f,-1", "not a plain number"),
    ("a,/f,1," + "0" * 32, "not the 64 hexadecimal digits"),
    (f"a,/f,1,{SUM},more", "has 5 fields"),
    ('"a,/f', "quoted field"),
], ids=lambda value: value[:24])
def test_a_bad_row_is_refused_with_its_line(over, row, message):
    with fails("EINVAL", "^inputs, line 4: ") as caught:
        over(f"path,url,size,sha256\r\nd/first,/f\r\n\r\n{row}\r\nlast,/f\r\n")
    assert message in caught.value.strerror


@pytest.mark.parametrize("text, message", [
    ("a,/f\n".encode("utf-16"), "UTF-16"),
    ("path,size\na,1\n", "line 2: this seems to be a table with no url column"),
    ("path,URL,url\n", "line 1: the column 'url' is there twice"),
])
def test_a_bad_file_is_refused(over, text, message):
    with fails("EINVAL", message):
        over(text)


def test_a_missing_or_huge_file_is_refused(work):
    with fails("ENOENT", "cannot read the manifest inputs"):
        Driver("null:", inputs="inputs")
    (work / "inputs").touch()
    os.truncate(work / "inputs", 1 << 40)
    with fails("EFBIG", "larger than 1"):
        Driver("null:", inputs="inputs")


@pytest.mark.unsanitized
def test_a_million_lines_load(over, work):
    (work / "f").write_text("data")
    inputs = over("".join(f"d{number % 2}/{number}\t{work}/f\n" for number in range(1_000_000)))
    assert inputs.read("d0/0") == inputs.read("d1/999999") == b"data"
    with fails("ENOENT"):
        inputs.stat("d0/999999")


@on(*KINDS)
@pytest.mark.parametrize("checks", ["", f"\t{SUM}", f"\t{len(DATA)}\t{SUM}"], ids=len)
def test_every_kind_is_a_source(over, site, checks):
    site.write("é f", DATA)
    inputs = over(f"in/f\t{site.url}/é f{checks}\n", **site.options)
    assert inputs.stat("in/f")["fixed"]
    assert inputs.read("in/f") == DATA and inputs.read("in/f", 1_100_000, 9) == DATA[1_100_000:][:9]


@on("directory", "http", "s3")
@pytest.mark.parametrize("data", [DATA[:-1] + b"?", DATA + b"more", DATA[:-1], b""], ids=len)
def test_bytes_that_fail_the_checksum_are_an_error(over, site, data):
    site.write("f", data)
    inputs = over(f"sized\t{site.url}/f\t{len(DATA)}\t{SUM}\nunsized\t{site.url}/f\t{SUM}\n",
                  **site.options)
    for line, path in enumerate(["sized", "unsized"], 1):
        with fails("EBADMSG", f"line {line} of the manifest"):
            inputs.read(path, 0, 10)


def test_a_checked_read_survives_a_cut_and_needs_no_length(over, server):
    inputs = over(f"f\t{server.url}/f\t{len(DATA)}\t{SUM}\nsized\t{server.url}/f\t{len(DATA)}\n")
    server.once("GET", lambda request: request.file(DATA, cut=500_000))
    assert inputs.read("f") == DATA
    server.script = lambda request: request.reply(200, DATA, Content_Length=None)
    assert inputs.read("f") == inputs.read("sized") == DATA
    server.script = lambda request: request.reply(200, DATA + b"more", Content_Length=None)
    with fails("EBADMSG"):
        inputs.read("f")


def test_an_empty_input(over, server):
    server.script = lambda request: request.file(b"")
    assert over(f"f\t{server.url}/f\t0\t{EMPTY_SUM}\n").stat("f")["size"] == 0


def test_a_missing_source_is_an_error_not_a_missing_file(over, work):
    site = Nginx()
    inputs = over(f"a\t{site.url}/gone\nb\t{work}/gone\nc\t{work}\n")
    for path, message in ("a", "/gone: HTTP 404"), ("b", "/gone: No such"), ("c", "not a regular"):
        with fails("EIO", message):
            inputs.stat(path)


@pytest.mark.parametrize("inside", [False, True])
def test_a_file_source_may_be_a_symlink_or_a_program_and_may_change(over, work, origin, inside):
    top = origin if inside else work
    (top / "tool").write_text("one")
    (top / "tool").chmod(0o4755)
    (top / "link").symlink_to("tool")
    inputs = over(f"bin/tool\t{top}/tool\nlinked\t{top}/link\n")
    for path in "bin/tool", "linked":
        st = inputs.stat(path)
        assert st["mode"] == S_IFREG | 0o555 and inputs.read(path) == (top / "tool").read_bytes()
        with open(top / "tool", "a") as file:
            file.write("more")
        with fails("ESTALE"):
            inputs.read(path, version=st)


@on("directory", "dav", "s3")
def test_inputs_lie_over_any_origin(over, site, work):
    (work / "source").write_text("input")
    site.write("shared/theirs", b"theirs")
    site.write("shared/f", b"hidden")
    inputs = over(f"shared/f\t{work}/source\nonly/here/f\t{work}/source\n", site.url,
                  **site.options)
    assert set(inputs.list()) == {"shared", "only"}
    assert set(inputs.list("shared")) == {"theirs", "f"}
    assert inputs.read("shared/f") == b"input" and inputs.read("shared/theirs") == b"theirs"
    assert S_IFMT(inputs.stat("only/here")["mode"]) == S_IFDIR
    for change in (lambda: inputs.put("shared/f", b"x", replaces=inputs.stat("shared/f")),
                   lambda: inputs.remove("shared/f"), lambda: inputs.rename("shared/f", "g"),
                   lambda: inputs.rename("shared/theirs", "shared/f"),
                   lambda: inputs.rename("shared", "moved", S_IFDIR)):
        with fails("EROFS", "manifest"):
            change()
    inputs.put("only/here/output", b"result")
    assert site.files() == {"shared/theirs", "shared/f", "only/here/output"}
    assert site.read("shared/f") == b"hidden"
