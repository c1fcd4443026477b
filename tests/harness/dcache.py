"""A door and a pool that answer as dCache's source says, with its default settings.

It follows DcacheResourceFactory, DcacheDirectoryResource and HttpPoolRequestHandler of dCache 12,
and the MoveHandler, MkColHandler and DeleteHelperImpl of Milton, its WebDAV library.
"""

import shutil
import uuid
from email.utils import formatdate
from urllib.parse import parse_qs, quote, unquote, urlsplit

from harness.scripted import Scripted

DOOR = {"Server": "dCache/12.0.0"}


class Dcache:
    """Exports the directory `top`. `movers` holds the transfers that the pool has not released.
    While `listing_fails`, every directory seems empty to a PROPFIND."""

    def __init__(self, top, certificate=None):
        self.top, self.movers, self.listing_fails = top, {}, False
        self.door = Scripted(self.at_door, certificate)
        self.door.expecting = self.expecting
        self.pool = Scripted(self.at_pool, certificate)

    def file(self, url):
        """Java's decoding, which turns what is not UTF-8 into U+FFFD."""
        return self.top / unquote(urlsplit(url).path, errors="replace").strip("/")

    def link(self, file):
        return "/" + quote(str(file.relative_to(self.top)))

    def validators(self, file):
        st = file.stat()
        return {"ETag": f'"{st.st_ino:036X}_{st.st_mtime_ns // 10**6 % 2**31}"',
                "Last_Modified": formatdate(st.st_mtime, usegmt=True)}

    def to_pool(self, request, status, file):
        mover = str(uuid.uuid4())
        self.movers[mover] = file
        request.reply(status, **DOOR,
                      Location=f"{self.pool.url}{self.link(file)}?dcache-http-uuid={mover}")

    def create(self, file):
        """Each upload is a new file, with a new id."""
        file.parent.mkdir(parents=True, exist_ok=True)
        fresh = self.top.parent / str(uuid.uuid4())
        fresh.touch()
        fresh.rename(file)

    def expecting(self, request):
        self.create(self.file(request.path))
        self.to_pool(request, 307, self.file(request.path))

    def at_door(self, request):
        file = self.file(request.path)
        if request.command not in ("PUT", "MKCOL") and not file.exists():
            return request.reply(404, **DOOR)
        try:
            status = getattr(self, request.command.lower())(request, file)
        except OSError:
            status = 500
        if status:
            request.reply(status, **DOOR)

    def head(self, request, file):
        request.head(200, Content_Length=file.stat().st_size, **self.validators(file), **DOOR)

    def get(self, request, file):
        if not file.is_dir():
            self.to_pool(request, 302, file)
        elif request.path.endswith("/"):
            request.reply(200, b"<html><script></script></html>", Content_Type="text/html", **DOOR)
        else:
            request.reply(302, Location=f"{self.door.url}{request.path}/", **DOOR)

    def propfind(self, request, file):
        deep = request.headers["Depth"] == "1" and file.is_dir() and not self.listing_fails
        responses = "".join(map(self.describe, [file, *(file.iterdir() if deep else ())]))
        if not responses:
            return 404
        request.reply(207, f'<d:multistatus xmlns:d="DAV:">{responses}</d:multistatus>'.encode(),
                      **DOOR)

    def describe(self, file):
        try:
            said, size, directory = self.validators(file), file.stat().st_size, file.is_dir()
        except FileNotFoundError:
            return ""
        found = (f"<d:getetag>{said['ETag']}</d:getetag>"
                 f"<d:getlastmodified>{said['Last_Modified']}</d:getlastmodified>"
                 + ("<d:resourcetype><d:collection/></d:resourcetype>" if directory else
                    f"<d:resourcetype/><d:getcontentlength>{size}</d:getcontentlength>"))
        stats = "".join(f"<d:propstat><d:prop>{each}</d:prop><d:status>HTTP/1.1 {status}</d:status>"
                        "</d:propstat>" for each, status in
                        ((found, "200 OK"), ("<d:getcontentlength/>" * directory, "404 Not Found")))
        return (f"<d:response><d:href>{self.link(file)}{'/' * directory}</d:href>{stats}"
                "</d:response>")

    def put(self, request, file):
        """Without Expect, the door relays the bytes."""
        if file.is_dir():
            return 405
        self.create(file)
        file.write_bytes(request.body)
        return 201

    def mkcol(self, request, file):
        if not file.parent.is_dir():
            return 409
        if file.exists():
            return 405
        file.mkdir()
        return 201

    def delete(self, request, file):
        if file.is_dir():
            shutil.rmtree(file)
        else:
            file.unlink()
        return 204

    def move(self, request, file):
        to = self.file(request.headers["Destination"])
        if not to.parent.is_dir():
            return 409
        taken = to.exists()
        if taken and (to == file or request.headers["Overwrite"] != "T"):
            return 403 if to == file else 412
        if taken:
            self.delete(request, to)
        file.rename(to)
        return 204 if taken else 201

    def at_pool(self, request):
        [mover] = parse_qs(urlsplit(request.path).query).get("dcache-http-uuid", [None])
        file = self.movers.get(mover)
        if file != self.file(request.path):
            return request.reply(400)
        if request.command == "PUT" or "Range" not in request.headers \
                or request.headers["Connection"] == "close":
            del self.movers[mover]
        if request.command == "PUT":
            file.write_bytes(request.body)
            return request.reply(201)
        request.file(file.read_bytes(), ETag=None)
