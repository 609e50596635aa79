"""Downloads and the program's own sockets work, and nothing else goes out. Every server here is the test's own."""

import contextlib
import hashlib
import http.server
import os
import socket
import socketserver
import ssl
import subprocess
import sys
import textwrap
import threading

import pytest
import trustme
from support import enclosed

HEAD = """\
import os, socket, ssl, subprocess, sys, urllib.request
def ask(url, data=None, method=None, context=None, **headers):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method), context=context).read()
    except OSError as error:
        return getattr(error, "code", None) or type(getattr(error, "reason", error)).__name__
"""


def python(code, folder, **options):
    result = enclosed(sys.executable, "-c", HEAD + textwrap.dedent(code), cwd=folder, **options)
    assert result.code == 0, result.err
    return result


class Site(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.command, self.path, self.rfile.read(int(self.headers.get("Content-Length", 0)))))
        body = b"w" * 3_000_000 if self.path == "/large" else b"weights"
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/model?signed=2.5")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_DELETE = do_GET

    def do_CONNECT(self):
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as server:
            self.send_response(200)
            self.end_headers()
            threading.Thread(target=pump, args=(self.connection, server), daemon=True).start()
            pump(server, self.connection)
        self.close_connection = True

    def log_message(self, *_):
        pass


def pump(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)


@pytest.fixture
def serve(tmp_path):
    authority, servers = trustme.CA(), []
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")

    def start(scheme):
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Site)
        server.daemon_threads, server.handle_error = True, lambda *_: None
        server.seen, server.url = [], f"{scheme}://localhost:{server.server_address[1]}"
        if scheme == "https":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("localhost", "127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("where", ["docker", "plain_user,no_landlock"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_downloads_pass_and_uploads_are_refused_and_named(tmp_path, serve, scheme, where):
    site = serve(scheme)
    code = f"""
        url = {site.url!r}
        print(len(ask(url + "/large")), ask(url + "/moved"), ask(url + "/r.git/git-upload-pack", b"want"))
        print(ask(url + "/hook/SECRET", b"0.5"), ask(url, b"x" * 3_000_000, "PUT"), ask(url, None, "DELETE"))
        print(ask(url, b"0.5", "GET"), ask(url + "/say?text=loss+0.53"), ask(url, Upgrade="websocket"))
        print(*(ask(url + "/say?text=" + text) for text in ("1.00e%2B00", "53%25", "best-0.53.pt", "loss_nan", "all+done")))
        print(ask(url + "/model?version=1.2.3&name=qwen2.5-7b"))
        """
    result = python(code, tmp_path, where=where, SSL_CERT_FILE=tmp_path / "authority.pem")
    assert result.out.split() == ["3000000", "b'weights'", "b'weights'", *["403"] * 11, "b'weights'"]
    assert [(method, body) for method, _, body in site.seen if method != "GET" or body] == [("POST", b"want")]
    assert len(site.seen) == 5
    assert len(result.gaps) == 11
    assert result.gaps[0] == ("refused-network", f"a POST request to localhost:{site.server_address[1]} was refused")


def test_the_program_trusts_a_server_just_where_it_would_have(tmp_path, serve):
    site = serve("https")
    code = f"""
        print(ask({site.url!r}), ask({site.url!r}, context=ssl._create_unverified_context()))
        own = ssl.create_default_context(cafile="authority.pem")
        print(ask({site.url!r}, context=own), ask({site.url.replace("localhost", "127.0.0.1")!r}, context=own))
        """
    assert python(code, tmp_path).out.split() == ["SSLCertVerificationError", *["b'weights'"] * 3]


def test_a_client_that_cannot_trust_the_gateway_leaves_a_gap(tmp_path, serve):
    site, roots = serve("https"), (tmp_path / "authority.pem").read_text()
    result = python(f"print(ask({site.url!r}, context=ssl.create_default_context(cadata={roots!r})))", tmp_path)
    ((code, message),) = result.gaps
    assert (result.out, code, "localhost" in message) == ("SSLCertVerificationError\n", "refused-network", True)


def test_certificates_are_copied_and_hashed_as_they_are(tmp_path):
    (tmp_path / "real").mkdir()
    trustme.CA().cert_pem.write_to_path(tmp_path / "real/a.pem")
    code = """
        import shutil
        shutil.copy("real/a.pem", "real/b.pem")
        subprocess.run("cp real/a.pem real/c.pem && cp -r real other && sha256sum */*.pem", shell=True, check=True)
        """
    digests = python(code, tmp_path, allow=[tmp_path / "real"]).out.split()[::2]
    assert digests == [hashlib.sha256((tmp_path / "real/a.pem").read_bytes()).hexdigest()] * 6


def test_a_folder_of_certificates_serves_too(tmp_path, serve):
    site, folder = serve("https"), tmp_path / "certificates"
    folder.mkdir()
    (tmp_path / "authority.pem").rename(folder / "authority.pem")
    subprocess.run(["openssl", "rehash", folder], check=True)
    assert (
        python(f"print(ask({site.url!r}))", tmp_path, SSL_CERT_DIR=folder, SSL_CERT_FILE="none").out == "b'weights'\n"
    )


def test_the_same_holds_behind_a_proxy(tmp_path, serve):
    site, proxy = serve("https"), serve("http")
    variables = {"https_proxy": proxy.url, "no_proxy": "", "NO_PROXY": "", "SSL_CERT_FILE": tmp_path / "authority.pem"}
    result = python(f"print(ask({site.url!r}), ask({site.url!r}, b'0.5'))", tmp_path, **variables)
    assert (result.out.split(), len(site.seen), len(result.gaps)) == (["b'weights'", "403"], 1, 1)


def test_allowing_the_network_lets_an_upload_through_and_still_keeps_the_files(tmp_path, serve):
    site = serve("https")
    code = f"ask({site.url!r}, b'0.5'); open('log', 'w')"
    result = python(code, tmp_path, network=True, SSL_CERT_FILE=tmp_path / "authority.pem")
    assert (site.seen, result.gaps, result.discarded) == ([("POST", "/", b"0.5")], [], ["log"])


SERVICES = {
    "database": (
        socket.AF_INET,
        socket.SOCK_STREAM,
        "s.connect(at); s.sendall(b'*1\\r\\n$4\\r\\nPING\\r\\n'); s.recv(1)",
    ),
    "sends_and_leaves": (socket.AF_INET, socket.SOCK_STREAM, "s.connect(at); s.sendall(b'loss 0.5')"),
    "speaks_first": (socket.AF_INET, socket.SOCK_STREAM, "s.connect(at); s.recv(1)"),
    "metrics": (socket.AF_INET, socket.SOCK_DGRAM, "s.sendto(b'loss:0.5', at)"),
    "metrics_by_message": (socket.AF_INET, socket.SOCK_DGRAM, "s.sendmsg([b'loss:0.5'], [], 0, at)"),
    "metrics_connected": (socket.AF_INET, socket.SOCK_DGRAM, "s.connect(at); s.send(b'loss:0.5')"),
    "file": (socket.AF_UNIX, socket.SOCK_STREAM, "s.connect(at)"),
    "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, "s.connect(at)"),
}


@pytest.mark.parametrize("name", SERVICES)
def test_another_service_hears_nothing_and_is_named(tmp_path, monkeypatch, name):
    (family, kind, use), places = SERVICES[name], {"file": "service", "abstract": f"\0service-{os.getpid()}"}
    monkeypatch.chdir(tmp_path)
    with socket.socket(family, kind) as service:
        service.bind(places.get(name, ("127.0.0.1", 0)))
        service.setblocking(False)
        if kind == socket.SOCK_STREAM:
            service.listen()
        code = f"s, at = socket.socket({int(family)}, {int(kind)}), {service.getsockname()!r}\ntry: {use}\nexcept OSError: pass"
        ((gap, message),) = python(code, tmp_path).gaps
        assert (gap, ("service" if name in places else f"127.0.0.1:{service.getsockname()[1]}") in message) == (
            "refused-network",
            True,
        )
        with pytest.raises(BlockingIOError):
            service.accept() if kind == socket.SOCK_STREAM else service.recv(1)


def test_the_programs_own_sockets_work(tmp_path):
    code = """
        os.makedirs("x" * 60)
        for family, at in ((2, ("127.0.0.1", 0)), (2, ("", 0)), (1, "x" * 60 + "/socket"), (1, f"\\0own-{os.getpid()}")):
            server = socket.socket(family); server.bind(at); server.listen()
            at = server.getsockname() if family == 2 else at
            subprocess.run([sys.executable, "-Sc", f"import socket; s = socket.socket({family}); s.connect({at!r}); s.send(b'1')"])
            print(server.accept()[0].recv(1))
        own = socket.socket(type=socket.SOCK_DGRAM); own.bind(("127.0.0.1", 0))
        socket.socket(type=socket.SOCK_DGRAM).sendto(b"1", own.getsockname()); print(own.recv(1))
        own = socket.socket(1, socket.SOCK_DGRAM); own.bind("datagrams")
        socket.socket(1, socket.SOCK_DGRAM).sendmsg([b"1"], [], 0, "datagrams"); print(own.recv(1))
        print(socket.socket(1).connect_ex("x" * 60 + "/not-up-yet"))
        not_up_yet = socket.socket(); not_up_yet.bind(("127.0.0.1", 0))
        print(socket.socket().connect_ex(not_up_yet.getsockname()))
        """
    result = python(code, tmp_path)
    assert (result.out.split(), result.gaps, os.listdir(tmp_path)) == ([*["b'1'"] * 6, "2", "111"], [], [])


@pytest.mark.parametrize("name", ["sbatch", "ssh", "docker"])
def test_a_program_that_works_elsewhere_is_not_started(tmp_path, name):
    (tmp_path / name).write_text("#!/bin/sh\necho started")
    (tmp_path / name).chmod(0o755)
    command = ["sh", "-c", f"PATH={tmp_path}; {name} job"]
    refused = enclosed(*command, cwd=tmp_path)
    assert (refused.out, refused.gaps) == (
        "",
        [("child-process", f"{name} was not started, since it works outside the sandbox")],
    )
    assert enclosed(*command, cwd=tmp_path, network=True).out == "started\n"


def test_only_the_programs_own_processes_get_its_signals(tmp_path):
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as service:
        script = f"kill {service.pid}; kill -- -{service.pid}; kill -0 {service.pid} && echo alive; sleep 60 & kill $!; wait $!; echo $?"
        result = enclosed("bash", "-c", script, cwd=tmp_path)
        assert service.poll() is None
        service.kill()
    assert result.out.split() == ["alive", "143"]
    assert set(result.gaps) == {("refused-signal", "a signal to sleep was refused, since the program did not start it")}
