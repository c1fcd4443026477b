"""A web server on loopback that misbehaves as a test tells it to."""

import contextlib
import http.client
import http.server
import re
import socket
import ssl
import threading
import zlib


class Request(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.play
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def handle_expect_100(self):
        if not self.server.expecting:
            return super().handle_expect_100()
        self.server.seen.append((self.command, self.path, self.headers))
        self.server.expecting(self)
        self.drop()
        return False

    def client(self):
        """The last common name in the client's certificate, or None."""
        shown = self.connection.getpeercert()
        return shown["subject"][-1][0][1] if shown else None

    def play(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self.server.seen.append((self.command, self.path, self.headers))
            line = f"{self.command} {self.path}"
            fault = next((each for each in self.server.faults if re.search(each[0], line)), None)
            if fault:
                self.server.faults.remove(fault)
        (fault[1] if fault else self.server.script)(self)

    def head(self, status, **headers):
        """An underscore in a name is a hyphen, and a value of None leaves the header out."""
        self.send_response_only(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.close_connection = headers.get("Content_Length") is None

    def reply(self, status, body=b"", cut=None, **headers):
        """With `cut`, the connection ends after that many bytes of the body."""
        self.head(status, **{"Content_Length": len(body), **headers})
        if self.command != "HEAD":
            self.wfile.write(body[:cut])
        self.close_connection |= cut is not None

    def file(self, data, ranges=True, most=None, **more):
        """Answers a GET of `data`, with at most `most` bytes of the range that was asked for."""
        more = {"ETag": f'"{zlib.crc32(data):x}"', **more}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not asked or not ranges:
            return self.reply(200, data, **more)
        start = int(asked[1])
        part = data[start:int(asked[2]) + 1][:most]
        if not part:
            return self.reply(416, Content_Range=f"bytes */{len(data)}")
        extent = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        self.reply(206, part, **{"Content_Range": extent, **more})

    def endless(self, status, first, again):
        self.head(status)
        self.wfile.write(first)
        for _ in range((1 << 30) // len(again)):
            self.wfile.write(again)

    def drop(self):
        self.close_connection = True

    def stall(self):
        """Says nothing until the client gives up."""
        self.rfile.read(1)
        self.drop()

    def ask(self, port):
        """Passes the request on, unchanged, and returns the answer without sending it."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(self.command, self.path, self.body or None, dict(self.headers))
            answer = connection.getresponse()
            return answer, answer.read()

    def forward(self, port):
        answer, body = self.ask(port)
        headers = {name.title().replace("-", "_"): value for name, value in answer.getheaders()
                   if name.lower() not in ("transfer-encoding", "connection")}
        self.reply(answer.status, body, **headers)


class Scripted(http.server.ThreadingHTTPServer):
    """`script(request)` answers each Request. `seen` holds (method, target, headers).

    `expecting(request)`, if set, answers in place of a "100 Continue". With `clients`, the file of
    an authority, the server asks for a certificate.
    """

    request_queue_size = 64
    expecting = None

    def __init__(self, script, certificate=None, clients=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.script, self.seen, self.faults, self.lock = script, [], [], threading.Lock()
        self.port = self.server_address[1]
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_name("key.pem"))
            if clients:
                context.load_verify_locations(clients)
                context.verify_mode = ssl.CERT_OPTIONAL
                context.verify_flags |= ssl.VERIFY_ALLOW_PROXY_CERTS
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.accept_all, daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def accept_all(self):
        while self.socket.fileno() >= 0:
            with contextlib.suppress(OSError):
                self.process_request(*self.get_request())

    def handle_error(self, *_):
        """Clients hang up on a server like this one."""

    def once(self, pattern, script, times=1):
        """Answers the next requests whose "METHOD TARGET" matches with another script."""
        self.faults += [(pattern, script)] * times

    def count(self, pattern):
        return sum(bool(re.search(pattern, f"{each[0]} {each[1]}")) for each in self.seen)

    def stop(self):
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
