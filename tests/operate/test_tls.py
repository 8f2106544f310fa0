"""TLS and HTTP/2 with peers that share no code with the proxy: OpenSSL, curl and nginx."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest

import servers

MISSING = [tool for tool in ("openssl", "curl", "nginx") if not shutil.which(tool)]
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}")

CHAT = "/v1/chat/completions"
REQUEST = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Who called?"}]})
# Its answer says who called, and how. It ends each connection after seven requests.
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t;
    server {
        listen 127.0.0.1:PORT ssl http2;
        ssl_certificate server.pem; ssl_certificate_key server.key;
        ssl_client_certificate ca.pem; ssl_verify_client on;
        keepalive_requests 7; http2_max_concurrent_streams 3;
        default_type application/json;
        return 200 '{"choices": [{"index": 0, "finish_reason": "stop",
            "message": {"content": "$ssl_client_s_dn $server_protocol"}}]}';
    }
}
"""


def run(folder, *command, check=True):
    return subprocess.run(
        command, cwd=folder, input="", capture_output=True, text=True, timeout=120, check=check
    )


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """A root, a server under an intermediate with a PKCS #1 key, and a client with a SEC 1 key."""
    folder = tmp_path_factory.mktemp("pki")

    def issue(name, issuer, *extensions, rsa=False):
        key = f"{name}.key"
        make = f"genrsa -traditional -out {key} 2048"
        make = make if rsa else f"ecparam -name prime256v1 -genkey -out {key}"
        run(folder, "openssl", *make.split())
        request = f"req -x509 -key {key} -out {name}.pem -subj /CN={name} -days 2"
        request += f" -CA {issuer}.pem -CAkey {issuer}.key" if issuer else ""
        run(folder, "openssl", *request.split(), *(f"-addext={each}" for each in extensions))

    leaf = "basicConstraints=CA:FALSE"
    issue("ca", None)
    issue("intermediate", "ca")
    issue("server", "intermediate", leaf, "subjectAltName=DNS:localhost,IP:127.0.0.1", rsa=True)
    issue("client", "ca", leaf, "extendedKeyUsage=clientAuth")
    with (folder / "server.pem").open("a") as chain:
        chain.write((folder / "intermediate.pem").read_text())
    return folder


def accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.fixture(scope="module")
def backend(pki):
    """The configuration of a proxy in front of nginx."""
    with servers.reserved_port() as port:
        (pki / "nginx.conf").write_text(NGINX.replace("PORT", str(port)))
        with servers.running(["nginx", "-e", "stderr", "-p", pki, "-c", "nginx.conf"]) as nginx:
            nginx.wait_for(lambda: accepts(port))
            files = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"}
            yield (
                servers.table("admission", enabled=False)
                + servers.table("[backends]", name="nginx", url=f"https://localhost:{port}")
                + servers.table("backends.tls", **{k: str(pki / name) for k, name in files.items()})
            )


@pytest.fixture(scope="module")
def secure(plumbline, pki, backend):
    files = {"client_ca": "ca.pem", "cert": "server.pem", "key": "server.key"}
    tls = servers.table("tls", **{key: str(pki / name) for key, name in files.items()})
    with servers.serve(plumbline, tls + backend) as proxy:
        yield proxy


def curl(pki, *arguments, check=True):
    flags = ["-sS", "--noproxy", "*", "--cacert", "ca.pem", "--json", REQUEST]
    return run(pki, "curl", *flags, *arguments, check=check)


AS_CLIENT = ["--cert", "client.pem", "--key", "client.key"]


@pytest.mark.parametrize("tls", [["--tls-max", "1.2"], ["--tlsv1.3"]])
@pytest.mark.parametrize("version", ["1.1", "2"])
def test_curl_reaches_nginx_with_certificates_on_all_four_ends(pki, secure, tls, version):
    flags = [*tls, f"--http{version}", "-w", "%{stderr}%{http_version}", secure.url + CHAT]
    reply = curl(pki, *AS_CLIENT, *flags)
    assert json.loads(reply.stdout)["choices"][0]["message"]["content"] == "CN=client HTTP/2.0"
    assert reply.stderr == version
    assert curl(pki, *flags, check=False).returncode != 0


def test_openssl_verifies_the_chain_and_gets_no_old_protocol(pki, secure):
    connect = ["openssl", "s_client", "-connect", secure.url.removeprefix("https://")]
    connect += ["-CAfile", "ca.pem", "-cert", "client.pem", "-key", "client.key"]
    shown = run(pki, *connect, "-alpn", "http/1.1,h2", "-verify_return_error").stdout
    assert "ALPN protocol: h2" in shown and "Verification: OK" in shown
    old = run(pki, *connect, "-tls1_1", "-cipher", "DEFAULT:@SECLEVEL=0", check=False)
    assert old.returncode != 0 and "alert" in old.stderr


def test_requests_that_meet_nginxs_goaway_are_sent_again(pki, secure):
    flags = ["--parallel", "--parallel-max", "20", "-w", "%{stderr}%{http_code} "]
    reply = curl(pki, *AS_CLIENT, "--no-progress-meter", *flags, f"{secure.url}{CHAT}?n=[1-500]")
    assert reply.stderr.split() == ["200"] * 500
    assert secure.metrics().total("plumbline_backend_failures_total") == 0


def test_plain_http2_needs_prior_knowledge_and_an_upgrade_stays_at_http1(plumbline, pki, backend):
    with servers.serve(plumbline, backend) as proxy:
        for flag, version in [("--http2-prior-knowledge", "2"), ("--http2", "1.1")]:
            reply = curl(pki, flag, "-w", "%{stderr}%{http_code} %{http_version}", proxy.url + CHAT)
            assert reply.stderr == f"200 {version}"


def test_the_file_limit_is_raised_and_then_kept_to(plumbline, pki, backend, tmp_path):
    limited = tmp_path / "limited"
    limited.write_text(f'#!/bin/sh\nulimit -Sn 64\nulimit -Hn 556\nexec "{plumbline}" "$@"\n')
    limited.chmod(0o755)
    with servers.serve(limited, backend) as proxy, ExitStack() as idle:
        proxy.wait_for(lambda: "room for 150 connections" in proxy.log(), 60)
        address = ("127.0.0.1", int(proxy.url.rpartition(":")[2]))
        seated = [idle.enter_context(socket.create_connection(address)) for _ in range(150)]
        assert json.loads(curl(pki, proxy.url + CHAT).stdout)["error"]["code"] == "overloaded"
        seated[-1].sendall(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")
        assert seated[-1].recv(12) == b"HTTP/1.1 200"
        assert proxy.states() == {"nginx": "healthy"}
