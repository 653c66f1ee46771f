"""Serves the playground to a browser on this machine, and to nothing else.

It has three fixed pages, and `/run`. No part of a request is ever used as a file's name.
"""

import errno
import json
import select
import socket
import sys
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from simulator.errors import refuse
from simulator.playground import assets
from simulator.playground.answers import Lessons, Message, catalogue, respond

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8765
_MOST_REQUEST_BYTES = 4096
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self';"
    " img-src data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class Server(ThreadingHTTPServer):
    """Listens from the moment that it is made. Port 0 takes any that is free."""

    allow_reuse_address = sys.platform != "win32"  # where it would share a port that is in use

    def __init__(self, lessons: Lessons, first: str, port: int) -> None:
        super().__init__((LOOPBACK, port), _Handler)
        self.lessons, self.port = lessons, self.server_address[1]
        self.url = f"http://{LOOPBACK}:{self.port}/"
        ending = "" if self.port == 80 else f":{self.port}"
        self.hosts = {name + ending for name in (LOOPBACK, "localhost")}
        files = assets.page(catalogue(lessons, first), "server.js")
        self.pages = {
            "/": ("text/html", files["index.html"]),
            "/playground.js": ("text/javascript", files["playground.js"]),
            "/playground.css": ("text/css", files["playground.css"]),
        }

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # without HTTPServer's look-up of the name, which may stall

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a page may leave at any time
            super().handle_error(request, client_address)


def listening(lessons: Lessons, first: str, port: int | None) -> Server:
    """Open a server on this port. Without one it takes the default, or else any that is free."""
    if port is None:
        with suppress(OSError):
            return Server(lessons, first, DEFAULT_PORT)
    if port is not None and port not in range(2**16):
        raise refuse("--port", f"there is no port {port}", "use 1024 to 65535")
    try:
        return Server(lessons, first, port or 0)
    except OSError as error:
        why = "is in use" if error.errno == errno.EADDRINUSE else f"is refused ({error.strerror})"
        fix = "give another, or leave out --port to take a free one"
        raise refuse("--port", f"port {port} {why}", fix) from None


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30  # for a client that goes silent
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if not self._is_ours():
            return
        if page := self.server.pages.get(self.path.partition("?")[0]):
            self._begin(HTTPStatus.OK, page[0])
            self.wfile.write(page[1].encode())
        else:
            self._refuse(HTTPStatus.NOT_FOUND, f"There is no such page. Open {self.server.url}")

    def do_POST(self) -> None:
        if not self._is_ours():
            return
        length = self.headers.get("Content-Length", "")
        if self.path != "/run":
            self._refuse(HTTPStatus.NOT_FOUND, "Requests go to /run.")
        elif not (length.isdecimal() and len(length) < 9 and int(length) <= _MOST_REQUEST_BYTES):
            self._refuse(HTTPStatus.BAD_REQUEST, f"Send at most {_MOST_REQUEST_BYTES} bytes.")
        else:
            request = None
            with suppress(ValueError, RecursionError):
                request = json.loads(self.rfile.read(int(length)))
            self._begin(HTTPStatus.OK, "application/x-ndjson")
            respond(self.server.lessons, request, self._send, self._is_waiting)

    def _is_ours(self) -> bool:
        """Another site's page has its own origin or, if its name points here, its own host."""
        hosts, origins = self.headers.get_all("Host", []), self.headers.get_all("Origin", [])
        is_ours = len(hosts) == 1 and hosts[0].lower() in self.server.hosts
        if is_ours and all(origin == f"http://{hosts[0].lower()}" for origin in origins):
            return True
        self._refuse(HTTPStatus.FORBIDDEN, f"The playground answers only at {self.server.url}")
        return False

    def _is_waiting(self) -> bool:
        """The page closes a request's connection when a newer request replaces it."""
        try:
            is_readable = select.select([self.connection], [], [], 0)[0]
            return not is_readable or bool(self.connection.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def _send(self, message: Message) -> None:
        with suppress(OSError):  # the page has gone, as `_is_waiting` will say
            self.wfile.write(json.dumps(message, separators=(",", ":")).encode() + b"\n")

    def _begin(self, status: HTTPStatus, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Security-Policy", _POLICY)
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()

    def _refuse(self, status: HTTPStatus, text: str) -> None:
        self._begin(status, "text/plain")
        self.wfile.write(f"{text}\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        """A line for every move of a slider would bury the address."""
