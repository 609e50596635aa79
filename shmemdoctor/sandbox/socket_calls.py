"""Handles the system calls that name an address. The program's own sockets pass, and others lead to the gateway."""

import errno
import ipaddress
import os
import re
import socket
import stat
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from shmemdoctor.sandbox.gateway import Address, Gateway
from shmemdoctor.sandbox.layer import Layer
from shmemdoctor.sandbox.policy import Witness, os_error, refused_network
from shmemdoctor.sandbox.tracer import Handler, Instead, SystemCall
from shmemdoctor.sandbox.view import STAND_IN, FilePlace

_DNS = 53
_LISTENING = "0A"
# These only answer questions: names and users, the GPU's driver, and the display that a plotting library looks for.
_PART_OF_THE_SYSTEM = re.compile(
    r"/nscd/|/systemd/(?:resolve|userdb)/|/sss/pipes/|/nslcd/|/winbindd?/|/avahi-daemon/|/nvidia-|/\.X11-unix/|/wayland-"
)
_HEADER = struct.Struct("PI5Q")  # `struct msghdr`, which starts with the address and its size
_BYTES_PER_MESSAGE = 64


class SocketCalls:
    def __init__(self, layer: Layer, gateway: Gateway | None, short_folder: str, witness: Witness) -> None:
        """With no gateway every connection is allowed. A socket's path is short, so those lie in `short_folder`."""
        self._layer, self._gateway, self._short_folder = layer, gateway, short_folder
        self._witness = witness
        self._kinds: dict[int, int] = {}
        """This has the kind of each socket that the program has made, by its inode."""
        self._bound: set[str] = set()

    def handlers(self) -> dict[str, Handler]:
        return {
            "socket": self._make,
            "bind": self._bind,
            "connect sendto": self._reach,
            "sendmsg": self._send_message,
            "sendmmsg": self._send_messages,
        }

    def _make(self, call: SystemCall) -> Instead:
        def note(descriptor: int) -> int:
            if descriptor >= 0:
                self._kinds[os.stat(f"/proc/{call.thread}/fd/{descriptor}").st_ino] = call.integer("kind") & 0xF
            return descriptor

        return Instead(then=note)

    def _bind(self, call: SystemCall) -> Instead | None:
        raw = _raw_address(call)
        if _family(raw) != socket.AF_UNIX or raw[2:3] in (b"", b"\0"):
            return None
        place = self._place(call, raw, follow=False)
        if place.status:
            raise os_error(errno.EADDRINUSE)
        entry = self._layer.for_new(place, is_file=True)
        host = entry if place.is_real else f"{tempfile.mkdtemp(dir=self._short_folder)}/s"

        def note(result: int) -> int:
            if result == 0:
                self._bound.add(host)
                if host != entry:
                    os.symlink(STAND_IN + host, entry)
            return result

        return Instead({} if place.is_real and not place.is_diverted else _with_address(_unix(host)), then=note)

    def _reach(self, call: SystemCall) -> Instead | None:
        other = self._address_instead(call, _raw_address(call))
        return Instead(_with_address(other)) if other else None

    def _send_message(self, call: SystemCall) -> Instead | None:
        header = self._header_instead(call, call.arguments["header"])
        return Instead({"header": header}) if header else None

    def _send_messages(self, call: SystemCall) -> None:
        for number in range(call.integer("count")):
            self._header_instead(call, call.arguments["header"] + number * _BYTES_PER_MESSAGE)

    def _header_instead(self, call: SystemCall, start: int) -> list[int | str | bytes] | None:
        address, size, *rest = _HEADER.unpack(call.process.read(start, _HEADER.size))
        other = self._address_instead(call, call.process.read(address, size)) if address and size else None
        return [other, len(other), *rest] if other else None

    def _address_instead(self, call: SystemCall, raw: bytes) -> bytes | None:
        """Returns the address to use in place of this one, or None if it may be used as it is."""
        family = _family(raw)
        if family == socket.AF_UNIX:
            return self._local_instead(call, raw)
        if call.name == "connect" and family in (socket.AF_INET, socket.AF_INET6):
            self._note_service(_address_in(raw))
        if self._gateway is None or family in (socket.AF_UNSPEC, socket.AF_NETLINK):
            return None
        if family not in (socket.AF_INET, socket.AF_INET6):
            raise refused_network(f"a socket of family {family}")
        return self._internet_instead(call, raw, self._gateway)

    def _note_service(self, address: Address) -> None:
        if is_this_machine(address.host) and set(_bound_to(address.port, is_stream=True)) - self._kinds.keys():
            self._witness.note_service(address.port)

    def _local_instead(self, call: SystemCall, raw: bytes) -> bytes | None:
        if raw[2:3] == b"\0":  # an abstract name, which is no file
            name = os.fsdecode(raw[2:].replace(b"\0", b"@"))
            is_foreign = any(row[7:] == [name] and int(row[6]) not in self._kinds for row in _table("unix"))
            other = None
        else:
            place = self._place(call, raw, follow=True)
            if place.kind != stat.S_IFSOCK:  # its path in the layer may be too long for the kernel to say so
                raise os_error(errno.ECONNREFUSED if place.status else errno.ENOENT)
            name, other = place.path, _unix(place.host) if place.is_diverted else None
            is_foreign = place.host not in self._bound
        if is_foreign and self._gateway and not _PART_OF_THE_SYSTEM.search(name):
            raise refused_network(f"a connection to {name}")
        return other

    def _internet_instead(self, call: SystemCall, raw: bytes, gateway: Gateway) -> bytes | None:
        address = _address_in(raw)
        if address.port == _DNS:
            return None
        is_stream = self._kinds.get(os.stat(call.descriptor_link()).st_ino) == socket.SOCK_STREAM
        if is_this_machine(address.host):
            owners = set(_bound_to(address.port, is_stream=is_stream))
            if is_stream and not owners:
                raise os_error(errno.ECONNREFUSED)
            if owners <= self._kinds.keys():
                return None
        if call.name != "connect":
            raise refused_network(f"a datagram to {address}")
        # A datagram socket is often connected only to learn the machine's own address, so it keeps that.
        own_host = _source_towards(address)  # this fails as the call would, where there is no route
        if is_stream:
            own_host = "::1" if ":" in address.host else "127.0.0.1"
        port = gateway.port_for(address, own_host, socket.SOCK_STREAM if is_stream else socket.SOCK_DGRAM)
        return _internet(_family(raw), Address(own_host, port))

    def _place(self, call: SystemCall, raw: bytes, *, follow: bool) -> FilePlace:
        path = os.path.join(f"/proc/{call.thread}/cwd", os.fsdecode(raw[2:].partition(b"\0")[0]))
        return self._layer.view.find(path, follow=follow, pid=call.process.pid, thread=call.thread)


def _family(raw: bytes) -> int:
    return int.from_bytes(raw[:2], "little")


def _address_in(raw: bytes) -> Address:
    host = ipaddress.ip_address(raw[4:8] if _family(raw) == socket.AF_INET else raw[8:24])
    return Address(str(getattr(host, "ipv4_mapped", None) or host), int.from_bytes(raw[2:4], "big"))


def _internet(family: int, address: Address) -> bytes:
    start = struct.pack("H", family) + address.port.to_bytes(2, "big")
    if family == socket.AF_INET:
        return start + socket.inet_pton(family, address.host) + bytes(8)
    host = address.host if ":" in address.host else f"::ffff:{address.host}"
    return start + bytes(4) + socket.inet_pton(family, host) + bytes(4)


def _unix(path: str) -> bytes:
    return struct.pack("H", socket.AF_UNIX) + os.fsencode(path) + b"\0"


def _raw_address(call: SystemCall) -> bytes:
    return call.process.read(call.arguments["address"], call.integer("size"))


def _with_address(raw: bytes) -> dict[str, bytes | int]:
    return {"address": raw, "size": len(raw)}


def is_this_machine(host: str) -> bool:
    parsed = ipaddress.ip_address(host)
    if parsed.is_loopback or parsed.is_unspecified:
        return True
    return any(one.address.partition("%")[0] == host for own in psutil.net_if_addrs().values() for one in own)


def _source_towards(address: Address) -> str:
    """Returns this machine's address on the route there. Nothing is sent."""
    with socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address.host, address.port or 1))
        return str(probe.getsockname()[0])


def _bound_to(port: int, *, is_stream: bool) -> Iterator[int]:
    """Yields the inode of each socket of this machine that waits at the port."""
    for name in ("tcp", "tcp6") if is_stream else ("udp", "udp6"):
        for row in _table(name):
            if row[1].endswith(f":{port:04X}") and (row[3] == _LISTENING or not is_stream):
                yield int(row[9])


def _table(name: str) -> list[list[str]]:
    path = Path("/proc/net", name)
    lines = os.fsdecode(path.read_bytes()).splitlines() if path.exists() else []
    return [line.split(maxsplit=7 if name == "unix" else -1) for line in lines[1:]]
