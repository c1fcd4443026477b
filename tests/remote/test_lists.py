"""The lists of inputs that people have: each is read as it is meant, or refused as what it is."""

import base64
import errno
import gzip
import hashlib
import re
import urllib.parse

import pytest

from harness import fails_with, populate, run, stagefs

pytestmark = pytest.mark.once

FILES = {"a.dat": "first\n", "sub/b c.dat": "second\n"}
FLAT = {"a.dat": "first\n", "b c.dat": "second\n"}
ALGORITHMS = ["md5", "sha1", "sha224", "sha256", "sha384", "sha512"]
UUID = "0a1b2c3d-0000-4000-8000-00000000000"
SHOW = r"""cd m && find . -type f -printf '%P\0' -exec sh -c 'cat "$0"; printf "\0"' {} \;"""


class Sums:
    def __init__(self, text):
        self.size = len(text)
        for name in ALGORITHMS:
            digest = hashlib.new(name, text.encode()).digest()
            setattr(self, name, digest.hex())
            setattr(self, f"{name}_64", base64.b64encode(digest).decode())


A, B = map(Sums, FILES.values())


@pytest.fixture
def data(work):
    populate(work / "data", FILES)
    (work / "m").mkdir()
    return work / "data"


@pytest.fixture
def web(serve, data):
    def script(request):
        path = data / urllib.parse.unquote(request.path.split("?")[0]).lstrip("/")
        return request.file(path.read_bytes()) if path.is_file() else request.reply(404)
    return serve(script).url


@pytest.fixture
def read(request, work, data):
    """read(text) gives the mount's files ("" for one that cannot be read) and its messages."""
    def new(text, base=None, status=0):
        if isinstance(text, str):
            url = request.getfixturevalue("web") if "{url}" in text + (base or "") else None
            text, base = (each and each.format(d=data, url=url, a=A, b=B) for each in (text, base))
        (work / "list").write_bytes(text.encode() if isinstance(text, str) else text or b"")
        done = stagefs("run", "--inputs=list", *[f"--inputs-base={base}"] * bool(base), "null:",
                       "m", "--", "sh", "-c", SHOW, status=status)
        parts = done.stdout.split("\0")
        return dict(zip(parts[::2], parts[1::2])), done.stderr
    return new


def ids(value):
    return re.sub(r"\W+", " ", value)[:40] if isinstance(value, str) else ""


@pytest.mark.parametrize("command, base", [
    ("md5sum a.dat sub/*", "data"),
    ("sha1sum -b ./a.dat ./sub/*", "{url}"),
    ("sha224sum --tag a.dat sub/*", "file://{d}/"),
    ('sha256sum "$PWD"/a.dat "$PWD"/sub/*', None),
    ('sha256sum --tag "$PWD"/a.dat "$PWD"/sub/*', "{url}/"),
    ("sha384sum a.dat sub/* | sed 's/  / /; s/$/\r/'", "{d}"),
    ("sha512sum a.dat sub/*; md5sum --tag a.dat", "{d}"),
    ("openssl dgst -sha256 a.dat sub/*", "{d}"),
])
def test_what_a_checksum_program_wrote_is_read_and_checked(read, data, command, base):
    text = run("sh", "-c", command, cwd=data).stdout
    assert read(text, base) == (FILES, "")
    (data / "sub/b c.dat").write_text("Second\n")
    files, messages = read(text, base)
    assert files == {**FILES, "sub/b c.dat": ""} and "line 2 of the manifest says" in messages


@pytest.mark.parametrize("options", [[], ["--tag"]], ids=str)
def test_names_in_a_checksum_list_stay_as_they_are(read, data, options):
    odd = {name: name for name in ["back\\slash", "new\nline", "50%41 #1?.txt", "é,(x) = y", "7"]}
    populate(data, odd)
    assert read(run("md5sum", *options, *odd, cwd=data).stdout, "{url}") == (odd, "")


@pytest.mark.parametrize("text, base", [
    ("filename,url,md5\na.dat,{d}/a.dat,NA\nsub/b c.dat,{d}/sub/b c.dat,{b.md5}", None),
    ("path;md5_hash\na.dat;{a.md5_64}\nsub/b c.dat;{b.md5_64}", "{d}"),
    ("file_hash,File Path\n{a.sha1},{d}/a.dat\n{b.sha512},{d}/sub/b c.dat", None),
    ("name,checksum\na.dat,md5:{a.md5}\nsub/b c.dat,md5:{b.md5}", "{url}"),
    ("url,integrity\n{url}/a.dat,\n{url}/sub/b%20c.dat,sha384-{b.sha384_64}", "{url}"),
    ("path,sha256,md5\na.dat,{a.sha256},{b.md5}\nsub/b c.dat,,{b.md5}", "{d}"),
    ('a.dat {a.sha256}\n"sub/b c.dat" md5:{b.md5} {url}/sub/b%20c.dat', "{d}"),
    ("{a.md5}\t6\ta.dat\n{b.md5}\t7\tsub/b c.dat", "{d}"),
    ("%%%% HASHDEEP-1.0\n%%%% size,md5,filename\n##\n6,{a.md5},a.dat\n7,{b.md5},sub/b c.dat",
     "{d}"),
    ("a.dat\t\t\t{d}/a.dat\t\t6\nsub/b c.dat\t{d}/sub/b c.dat\t\t\t{b.sha1}", None),
    ("path\t\turl\t\tmd5\na.dat\t\t\t{d}/a.dat\nsub/b c.dat\t\t{d}/sub/b c.dat\t{b.md5}", None),
    ("path\turl\tmd5\na.dat\t\t{d}/a.dat\nsub/b c.dat\t{d}/sub/b c.dat\t\t{b.md5}", None),
], ids=ids)
def test_a_tables_checksums_are_checked(read, data, text, base):
    assert read(text, base) == (FILES, "")
    (data / "sub/b c.dat").write_text("Second\n")
    assert read(text, base)[0] == {**FILES, "sub/b c.dat": ""}


@pytest.mark.parametrize("text, base, files", [
    ("{url}/a.dat?box=1,2\n{url}/sub/b%20c.dat?box=3,4#top\n", None, FLAT),
    ("{url}/sub/b c.dat\n{url}/a.dat\n{url}/a.dat\n", "{url}", FILES),
    ("file://{d}/a.dat\nfile://localhost{d}/sub/b%20c.dat\n", None, FILES),
    ("{d}\n{d}/sub\n{d}/sub/b c.dat\n{d}/a.dat\n", None, FILES),
    ("{d}/sub/b c.dat\n", None, {"b c.dat": "second\n"}),
    ("{d}/sub/b c.dat\n", "{d}", {"sub/b c.dat": "second\n"}),
    ("./sub/b c.dat\n./sub\n./a.dat\n.\n", "{d}", FILES),
    ("sub/b c.dat\nsub/\na.dat\n", "{url}", FILES),
    ('\ufeff"{d}/a.dat";;\r\n;;\r\n{d}/sub/b c.dat;;\r\n', None, FILES),
    ("Downloads\nURL\n{url}/a.dat\n{url}/sub/b c.dat\n", None, FLAT),
    ("File name and size, May,,\nSource:,{url},\n\npath,url,size\na.dat,{d}/a.dat,NA\n"
     "path,url,size\nsub/b c.dat,{d}/sub/b c.dat,NaN\n", None, FILES),
    ("path,source,url,shape,shard,summary,sum,license_url,git_hash\n"
     "a.dat,NASA,{d}/a.dat,3x4,1,text,12,/none,abc\nsub/b c.dat,/none,{d}/sub/b c.dat",
     None, FILES),
    ("name,path\na.dat,{d}/a.dat\nb c.dat,{d}/sub/b c.dat\n", None, FLAT),
    ("File download URL\tSize\n{url}/a.dat\t6\n{url}/sub/b c.dat\t7\n", None, FLAT),
    ("path,source\na.dat,a.dat\nb c.dat,sub/b c.dat\n", "{url}", FLAT),
    ("\tpath\turl\tnote\tsize\n0\ta.dat\t{d}/a.dat\t\t6\n1\tb c.dat\t{d}/sub/b c.dat\t9\t",
     None, FLAT),
    ("url\t\tpath\tmd5\n{d}/a.dat\tnote\ta.dat\t\n", None, {"a.dat": "first\n"}),
    ("a.dat,6\nfile,6,{d}/a.dat\n", "{d}", {"a.dat": "first\n", "file": "first\n"}),
    ("20240101  {d}/a.dat\n", None, {"20240101": "first\n"}),
], ids=ids)
def test_a_list_is_read_as_it_is_meant(read, text, base, files):
    assert read(text, base) == (files, "")


def test_a_size_may_be_as_r_writes_it(read, data):
    files = {"a": "a" * 100_000, "b": "b" * 1_200_000}
    populate(data, files)
    assert read('"path","size"\n"a",1e+05\n"b",1.2e+06\n', "{d}") == (files, "")


def test_an_ena_report(read, data):
    text = ("run_accession\tfastq_bytes\tfastq_md5\tfastq_ftp\tsubmitted_md5\tsubmitted_ftp\n"
            "ERR1\t6;7\t{a.md5};{b.md5}\t127.0.0.1/a.dat;127.0.0.1/sub/b c.dat\t\t127.0.0.1/x\n"
            "ERR2\t\t\t\t{a.md5}\t127.0.0.1/sub/bad.bam\nERR3\t\t\t\t\t\n")
    (data / "sub/bad.bam").write_text("damaged")
    files, messages = read(text, "{url}")
    assert files == {**FLAT, "bad.bam": ""} and "line 4: the run has no files" in messages


def test_an_ena_report_is_fetched_by_https(connect, work, serve):
    plain = serve(lambda request: request.reply(404)).url.removeprefix("http://")
    (work / "list").write_text(f"run_accession\tfastq_ftp\nERR1\t{plain}/vol1/r.fq.gz\n")
    inputs = connect("null:", inputs="list", env={"STAGEFS_HTTP_RETRIES": "0"})
    with pytest.raises(OSError, match=f"https://{plain}/vol1/r.fq.gz"):
        inputs.stat("r.fq.gz")


def test_a_gdc_manifest(read, data):
    text = f"id\tfilename\tmd5\tsize\tstate\n{UUID}1\ta.bam\t{A.md5}\t6\treleased\n"
    files = {f"{UUID}1/a.bam": "first\n"}
    populate(data, {**files, f"api/{UUID}1": "first\n"})
    assert read(text, "{d}") == read(text, "{url}/api") == (files, "")
    assert "a GDC manifest" in read(text, status=1)[1]


@pytest.mark.parametrize("text, files, warning", [
    ("path,crc32\na.dat,12345678\nsub/b c.dat,0a1b2c3d", FILES, "line 2 and 1 more: 'crc32' is"),
    ("path,checksum\na.dat,\nsub/b c.dat,adler32:0a1b2c3d", FILES, "line 3: 'checksum' is not"),
    ("path,unpacked_md5\na.dat,{b.md5}\nsub/b c.dat,", FILES, "'unpacked_md5' is not checked"),
    ("path,md5\na.dat,pending\nsub/b c.dat,{b.md5}", FILES, "'md5' is not checked"),
    ("path,md5,sha256\na.dat,{a.md5},{a.sha1}", {"a.dat": "first\n"}, "'sha256' is malformed"),
    ("BLAKE2b (a.dat) = {b.sha512}\nMD5 (sub/b c.dat) = {b.md5}", FILES, "'BLAKE2b' is not"),
    ("0a1b2c3d0a1b2c3d  a.dat", {"a.dat": "first\n"}, "'0a1b2c3d0a1b2c3d' is not checked"),
    ("{b.md5},{d}/a.dat", {B.md5: "first\n"}, "looks like a checksum, but names the file"),
    ("name,path,url\nx,a.dat,{d}/a.dat", {"a.dat": "first\n"}, "'name' is passed over"),
    ("path,url,source\na.dat,,{d}/a.dat", {"a.dat": "first\n"}, "'url' is empty"),
    ("# none yet\npath,url\n", {}, "names no inputs"),
    ("-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{a.sha256}  a.dat\n"
     "- {b.sha256} *sub/b c.dat\n-----BEGIN PGP SIGNATURE-----\n\niQEzBAEB\n=AbCd\n"
     "-----END PGP SIGNATURE-----\n", FILES, "the PGP signature is not checked"),
], ids=ids)
def test_what_is_doubtful_is_warned_of(read, text, files, warning):
    shown, messages = read(text, "{d}")
    assert shown == files and warning in messages and messages.count("\n") == 1


@pytest.mark.parametrize("text, base, message", [
    ("", None, "is empty"),
    ("\ufeff\r\n", None, "is empty"),
    (gzip.compress(b"a,/f\n"), "/", "compressed with gzip"),
    (b"PK\3\4\x14\0", "/", "an xlsx or ods workbook"),
    (b"./a\0./b\0", "/", "names that end in NUL"),
    (b"\n<!DOCTYPE html>\n<html>\n", "/", "a web page"),
    (b'{\n "files": ["/a"]}', "/", "JSON"),
    (b"wget -nc ftp://127.0.0.1/f\n", "/", "a download script"),
    ("These are the reads of May\n", "/", "line 1: this seems to be text"),
    ("total 8\n-rw-r--r-- 1 me me 6 May  1 12:00 a\n", "/", "this seems to be text"),
    ("sample,fastq_1\nx,x_1.fq\n", "/", "a table whose columns are not known"),
    ("4038471504 6 a.dat\n", "/", "this seems to be text"),
    ("{a.md5}  a.dat\n", None, "a checksum list, which does not say where its files are; give "
                               "their directory or URL with --inputs-base"),
    ("./a.dat\n", None, "a list of names, which"),
    ("{a.md5}  a.dat\nmd5sum: sub: Is a directory\n", "/", "line 2: the other lines are a"),
    ("{a.md5}  a.dat\n{b.md5:.31}  b\n", "/", "line 2: the checksum is cut short"),
    ("SHA256 (a.dat) = {a.md5}\n", "/", "not the 64 hexadecimal digits"),
    ("path,md5\na.dat,1.23457E+31\n", "/", "not the 32 hexadecimal digits"),
    ("{a.md5}  a.dat\n{b.md5}  a.dat\n", "/", "a duplicate of line 1"),
    ("{a.md5}  ../a.dat\n", "/", "leaves the mount"),
    ("{a.md5}  -\n", "/", "of standard input"),
    ("-----BEGIN PGP SIGNED MESSAGE-----\n\n{a.md5}  a.dat\n", "/", "ends before its signature"),
    ("s3://b/1/f\ns3://b/2/f\n", None, "give the top that they share with --inputs-base"),
    ("s3://b/1/%2e/\n", None, "ends in no file's name"),
    ("http://127.0.0.1/%2e%2e%2fup\n", None, "leaves the mount"),
    ("s3://b/sub\n/d/a\n/d/sub/b\n", None, "need 'sub' as both a file and a directory"),
    ("/d/a\n/d/sub/\n", None, "line 2: this is a directory"),
    ("/d/a\n/d/b {a.md5}\n", None, "line 2: this seems to be text"),
    ("http://127.0.0.1/a.dat,b.dat\n", None, "a URL stands in place of the path"),
    ("a,/f\nb\n", "/", "line 2: no URL or absolute path"),
    ("a,/f\npath,url\nb,/g\n", None, "line 2: "),
    ("a,file://host/f\n", None, "write file:///PATH"),
    ("fastq_md5\tfastq_ftp\n{a.md5}\t127.0.0.1/a;127.0.0.1/b\n", None, "differ in number"),
    ("a\n", "data.example.org/v1", "give a directory, or a URL with its scheme"),
    ("a\n", "http://127.0.0.1/d?key=secret", "cannot have a query"),
    ("a\n", "ftp://127.0.0.1/d", "--inputs-base: 'ftp://' cannot be fetched"),
], ids=ids)
def test_anything_else_is_refused_as_what_it_is(read, text, base, message):
    messages = read(text, base, status=1)[1]
    assert message in messages and "secret" not in messages


def test_an_empty_file_is_checked_by_every_algorithm(read, data):
    (data / "empty").touch()
    rows = "".join(f"{name},empty,{hashlib.new(name).hexdigest()}\n" for name in ALGORITHMS)
    assert read("path,source,hash\n" + rows, "{d}") == (dict.fromkeys(ALGORITHMS, ""), "")


def test_a_pipe_is_refused(data):
    done = stagefs("run", "--inputs=/dev/stdin", "null:", "m", "--", "true", input="/f\n", status=1)
    assert "save the list as a file" in done.stderr


def test_the_base_may_be_a_site_default(read, work, web, monkeypatch):
    (work / "conf").write_text(f"inputs-base = {web}\n")
    monkeypatch.setenv("STAGEFS_CONFIG", str(work / "conf"))
    assert read("a.dat\nsub/b c.dat\n") == (FILES, "")


def test_a_state_remembers_the_base(mount, work, data, origin):
    (work / "list").write_text(f"{B.md5}  sub/b c.dat\n{B.md5}  a.dat\n")
    mounted = mount(inputs="list", inputs_base="data", flush_delay="1h")
    with fails_with(errno.EIO):
        (mounted / "a.dat").read_bytes()
    mounted.sh("cp 'sub/b c.dat' sub/copy")
    mounted.kill()
    stagefs("recover", "--state", mounted.state, cwd="/")
    assert (origin / "sub/copy").read_text() == "second\n"
