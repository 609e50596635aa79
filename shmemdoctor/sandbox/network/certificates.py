"""Lets the gateway read inside TLS, which is the only way to tell a download from an upload.

An authority is made for one start of the program, and its key stays in the tracer. Each bundle of certificates that the
program loads has that authority added. The gateway in turn trusts what those bundles do.
"""

import contextlib
import functools
import os
import re
import ssl
import stat
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from shmemdoctor.sandbox.disk.view import Place

if TYPE_CHECKING:
    import trustme

_BUNDLES = (".pem", ".crt", ".cer")
_SYSTEMS_OWN = re.compile(r"/(?:ssl|pki)/.*(?:ca-certificates|bundle|cert)\.\w+$")
_COPIER = re.compile(rb"cp|mv|install|cat|cmp|diff|git|tar|zip|\w+sum")
_LARGEST_BUNDLE = 1 << 23
_TRUSTED, _UNTRUSTED = "sandbox", "a server that could not be verified"
HASHED_NAME = "d2a10c6a.0"
"""OpenSSL looks for the authority under this name in a folder of certificates. It follows from the subject."""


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
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._authorities: dict[str, trustme.CA] = {}
        self._bundles: dict[bytes, str] = {}

    def substitute(self, given: str, place: Place) -> str | None:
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
