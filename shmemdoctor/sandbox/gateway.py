"""Stands between the program and every service that is not its own. It passes downloads on, and refuses the rest."""

import contextlib
import functools
import http.client
import io
import os
import re
import socket
import ssl
import stat
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from shmemdoctor.sandbox.policy import ALLOW_NETWORK, Witness, refused_network
from shmemdoctor.sandbox.view import FilePlace

if TYPE_CHECKING:
    import trustme

_BUNDLES = (".pem", ".crt", ".cer")
_SYSTEMS_OWN = re.compile(r"/(?:ssl|pki)/.*(?:ca-certificates|bundle|cert)\.\w+$")
_COPIER = re.compile(rb"cp|mv|install|cat|cmp|diff|git|tar|zip|\w+sum")
_LARGEST_BUNDLE = 1 << 23
_TRUSTED, _UNTRUSTED = "sandbox", "a server that could not be verified"
HASHED_NAME = "d2a10c6a.0"
"""OpenSSL looks for the authority under this name in a folder of certificates. It follows from the subject."""

_TLS = b"\x16"
_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r\n")
# git and the Hub ask for some downloads with a POST.
_READING_POST = re.compile(r"/git-upload-pack$|/info/lfs/objects/batch$|/api/\w+/.+/paths-info/")
# This finds a sentence, a percentage or a decimal number, but not a version as in `1.2.3` or `qwen2.5`.
_MESSAGE = re.compile(r"\s|\d%|(?<![A-Za-z\d.])(?:\d+\.\d+(?!\.?\d)|(?:nan|inf)\b)")
_LOCATION = re.compile(rb"\nlocation:[ \t]*(\S+)", re.IGNORECASE)
_KEEP_ALIVE = re.compile(rb"^(?:proxy-)?(?:connection|keep-alive):.*\n", re.IGNORECASE | re.MULTILINE)
_FORBIDDEN = b"HTTP/1.1 403 Refused by shmemdoctor\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_SECONDS_TO_SPEAK = 5  # in some protocols the server speaks first
_WEB_PORTS = (80, 443)
_LONGEST_HEAD, _CHUNK = 1 << 17, 1 << 18


def may_load_certificates(path: str, flags: int, pid: int) -> bool:
    """Tells whether a library of TLS may be opening this. A program that copies or hashes it must get the real file."""
    if not path.endswith((*_BUNDLES, HASHED_NAME)) or flags & os.O_NOFOLLOW:
        return False
    if _COPIER.fullmatch(Path(f"/proc/{pid}/comm").read_bytes().strip()):
        return False
    if not flags & os.O_CLOEXEC:  # as OpenSSL opens it, and not Python
        return True
    return bool(_SYSTEMS_OWN.search(path)) or b"=%s\0" % os.fsencode(path) in Path(f"/proc/{pid}/environ").read_bytes()


class Certificates:
    """Lets the gateway read inside TLS, which is the only way to tell a download from an upload.

    An authority is made for one start of the program, and its key stays in the tracer. Each bundle of certificates
    that the program loads has that authority added. The gateway in turn trusts what those bundles do.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._authorities: dict[str, trustme.CA] = {}
        self._bundles: dict[bytes, str] = {}

    def substitute(self, given: str, place: FilePlace) -> str | None:
        """Returns the file to open in place of one that holds certificates."""
        if given.endswith(HASHED_NAME):
            return self.authority_file()
        if not (place.status and place.kind == stat.S_IFREG):
            return None
        text = Path(place.host).read_bytes() if place.status.st_size < _LARGEST_BUNDLE else b""
        return self._with_authority(text) if b" CERTIFICATE-----" in text and b"PRIVATE KEY" not in text else None

    def authority_file(self) -> str:
        return self._with_authority(b"")

    def for_servers(self, *, verifies: bool) -> ssl.SSLContext:
        """Returns the context with which the gateway connects."""
        with self._lock:
            return _client_context(tuple(self._bundles.values()), verifies)

    def for_program(self, name: str, *, is_verified: bool) -> ssl.SSLContext:
        """The program can verify the gateway just where it could have verified the server."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority(_TRUSTED if is_verified else _UNTRUSTED).issue_cert(name).configure_cert(context)
        return context

    def _with_authority(self, text: bytes) -> str:
        with self._lock:
            if text not in self._bundles:
                with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                    file.write(text + b"\n" + self._authority(_TRUSTED).cert_pem.bytes())
                self._bundles[text] = file.name
            return self._bundles[text]

    def _authority(self, unit: str) -> "trustme.CA":
        import trustme  # it takes a while to load, and most programs need none

        with self._lock:
            if unit not in self._authorities:
                self._authorities[unit] = trustme.CA(organization_name="shmemdoctor", organization_unit_name=unit)
            return self._authorities[unit]


@functools.lru_cache(maxsize=2)
def _client_context(bundles: tuple[str, ...], verifies: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    for bundle in bundles:
        with contextlib.suppress(ssl.SSLError):  # the program may not be able to use it either
            context.load_verify_locations(bundle)
    if not verifies:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass
class _Exchange:
    """Holds one connection of the program's. The server is only called once there is something to ask it."""

    program: socket.socket
    address: Address
    server: socket.socket | None = None

    def connected(self) -> socket.socket:
        self.server = self.server or socket.create_connection(self.address)
        return self.server


class Gateway:
    def __init__(self, certificates: Certificates, witness: Witness) -> None:
        self._certificates, self._witness = certificates, witness
        self._doors: dict[tuple[str, Address, int], int] = {}
        self._redirects: set[str] = set()
        """Servers have given these queries, so the program has put nothing in them."""
        self._busy: list[threading.Thread] = []

    def port_for(self, address: Address, own_host: str, kind: socket.SocketKind) -> int:
        """Returns the port at `own_host` that stands in for the address."""
        if (own_host, address, kind) not in self._doors:
            door = socket.socket(socket.AF_INET6 if ":" in own_host else socket.AF_INET, kind)
            door.bind((own_host, 0))
            if kind == socket.SOCK_STREAM:
                door.listen(socket.SOMAXCONN)
            serve = self._accept if kind == socket.SOCK_STREAM else self._swallow
            threading.Thread(target=serve, args=(door, address), daemon=True).start()
            self._doors[own_host, address, kind] = door.getsockname()[1]
        return self._doors[own_host, address, kind]

    def finish(self) -> None:
        """Waits a moment, so that what the program sent just before its end is named too."""
        for thread in self._busy:
            thread.join(0.2)

    def _refuse(self, what: str) -> None:
        self._witness.gap(*refused_network(what).gap)

    def _swallow(self, door: socket.socket, address: Address) -> None:
        door.recv(1)
        self._refuse(f"a datagram to {address}")

    def _accept(self, door: socket.socket, address: Address) -> None:
        while True:
            thread = threading.Thread(target=self._serve, args=(_Exchange(door.accept()[0], address),), daemon=True)
            thread.start()
            self._busy = [*filter(threading.Thread.is_alive, self._busy), thread]

    def _serve(self, exchange: _Exchange) -> None:
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException):  # either side may break off
            while self._pass_request(exchange):
                pass
        for side in filter(None, (exchange.program, exchange.server)):
            side.close()

    def _pass_request(self, exchange: _Exchange) -> bool:
        """Returns whether it has opened a tunnel through a proxy, in which the real request follows."""
        head = self._head_of_request(exchange)
        if head is None:
            return False
        line = _REQUEST.match(head)
        if line is None or not head.endswith(b"\r\n\r\n"):
            self._refuse(f"a connection to {exchange.address}")
            return False
        method, target = (word.decode("latin-1") for word in line.groups())
        headers = http.client.parse_headers(io.BytesIO(head[line.end() :]))
        if method == "CONNECT":
            exchange.connected().sendall(head)
            exchange.program.sendall(_read_head(exchange.connected()))
            beyond = urlsplit(f"//{target}")
            exchange.address = Address(beyond.hostname or "", beyond.port or 443)
            return True
        if objection := self._objection(method, target, headers):
            self._refuse(f"{objection} to {headers.get('Host') or exchange.address}")  # a path may hold a secret
            _turn_away(exchange.program)
        else:
            self._download(exchange, head, headers)
        return False

    def _head_of_request(self, exchange: _Exchange) -> bytes | None:
        """Returns None if the program closes the connection unused, and what it has sent if that is not HTTP."""
        exchange.program.settimeout(None if exchange.address.port in _WEB_PORTS else _SECONDS_TO_SPEAK)
        try:
            if exchange.program.recv(1, socket.MSG_PEEK) == _TLS:
                self._open_tls(exchange)
            head = _read_head(exchange.program)
        except TimeoutError:
            return b""
        exchange.program.settimeout(None)
        return head or None

    def _objection(self, method: str, target: str, headers: http.client.HTTPMessage) -> str | None:
        url = urlsplit(target)
        if method == "POST" and _READING_POST.search(url.path):
            return None
        if method not in ("GET", "HEAD"):
            return f"a {method} request"
        if "Upgrade" in headers and "websocket" in headers["Upgrade"].lower():
            return "a WebSocket"
        if "Transfer-Encoding" in headers or headers.get("Content-Length", "0") != "0":
            return f"a {method} request with a body"
        query = unquote(url.query.replace("+", " "))
        if _MESSAGE.search(query) and url.query not in self._redirects and self._witness.has_made_up_values():
            return f"a {method} request with a value that may be made up"
        return None

    def _open_tls(self, exchange: _Exchange) -> None:
        def answer_as_server(connection: ssl.SSLObject | ssl.SSLSocket, asked: str | None, _: object) -> int | None:
            name = asked or exchange.address.host
            try:
                is_verified = self._secure(exchange, name, verifies=True)
            except OSError:
                return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE
            connection.context = self._certificates.for_program(name, is_verified=is_verified)
            answered.append(name)
            return None

        try:
            exchange.connected()  # if the server cannot be reached, that must not look like a fault of TLS
        except TimeoutError:
            raise ConnectionError from None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = answer_as_server
        answered: list[str] = []
        try:
            exchange.program = context.wrap_socket(exchange.program, server_side=True)
        except OSError:
            if answered:  # without the gateway it might have worked
                message = (
                    f"a connection to {answered[0]} failed, since the program does not trust the sandbox's gateway"
                )
                self._witness.gap("refused-network", message, ALLOW_NETWORK)
            raise

    def _secure(self, exchange: _Exchange, name: str, *, verifies: bool) -> bool:
        """Starts TLS with the server, and returns whether it is verified."""
        plain, exchange.server = exchange.connected(), None
        try:
            exchange.server = self._certificates.for_servers(verifies=verifies).wrap_socket(plain, server_hostname=name)
        except ssl.SSLCertVerificationError:
            return self._secure(exchange, name, verifies=False)
        return verifies

    def _download(self, exchange: _Exchange, head: bytes, headers: http.client.HTTPMessage) -> None:
        """A connection serves one request, so that each is seen."""
        server = exchange.connected()
        server.sendall(_closing(head))
        _pass_body(exchange.program, server, headers)
        answer = _read_head(server)
        self._redirects.update(urlsplit(place.decode("latin-1")).query for place in _LOCATION.findall(answer))
        exchange.program.sendall(_closing(answer) if answer else b"")
        while data := server.recv(_CHUNK):
            exchange.program.sendall(data)
        if isinstance(exchange.program, ssl.SSLSocket):  # or an answer with no stated length would look cut off
            exchange.program.settimeout(1)
            exchange.program.unwrap()


def _pass_body(program: socket.socket, server: socket.socket, headers: http.client.HTTPMessage) -> None:
    with program.makefile("rb") as body:
        if "Transfer-Encoding" not in headers:
            server.sendall(body.read(int(headers.get("Content-Length", 0))))
            return
        size = None
        while size != 0:
            line = body.readline()
            size = int(line, 16)
            server.sendall(line + body.read(size + 2))


def _read_head(connection: socket.socket) -> bytes:
    """Reads up to the blank line and no further. It stops early at what cannot be HTTP."""
    head = bytearray()
    while not head.endswith(b"\r\n\r\n") and len(head) < _LONGEST_HEAD and (byte := connection.recv(1)):
        head += byte
        if not head[:3].isalpha() or (byte == b"\n" and b"HTTP/1." not in head):
            break
    return bytes(head)


def _closing(head: bytes) -> bytes:
    return _KEEP_ALIVE.sub(b"", head)[:-2] + b"Connection: close\r\n\r\n"


def _turn_away(program: socket.socket) -> None:
    """The program only reads the answer once it has sent all of its request."""
    program.sendall(_FORBIDDEN)
    program.settimeout(1)
    while program.recv(_CHUNK):
        pass
