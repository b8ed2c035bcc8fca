"""Logins of every kind, through the vendors' own libraries, against token services on loopback."""

import hashlib
import ipaddress
import json
import socket
import threading
import time
from datetime import datetime

import orbax.checkpoint as ocp
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support import assert_same, files_below, state_at
from werkzeug import Request, Response
from werkzeug.serving import make_server

import ckptkeeper as ck
from ckptkeeper.storage import MARKER, open_store

on_s3, on_gcs = (pytest.mark.parametrize("faulty", [scheme], indirect=True) for scheme in ("s3", "gs"))
IMPERSONATION = "/v1/projects/-/serviceAccounts/trainer@example.invalid:generateAccessToken"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **options):
        assert host == "127.0.0.1"
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


class Logins:
    """AWS's SSO portal, and Google's STS and IAM. Each answer holds a new token, and only the newest is `valid`."""

    def __init__(self, certificate):
        self.requests, self.valid, self.status = [], None, 200
        application, tls = Request.application(self.answer), (certificate, certificate)
        self.server = make_server("127.0.0.1", 0, application, threaded=True, ssl_context=tls)
        self.url = f"https://127.0.0.1:{self.server.port}"

    def answer(self, request):
        self.requests.append((request.path, request.values.to_dict()))
        self.valid = token = f"token{len(self.requests)}"
        role = {"accessKeyId": token, "secretAccessKey": "dummy", "sessionToken": token}
        body = {
            "/federation/credentials": {"roleCredentials": role | {"expiration": int(time.time() + 3600) * 1000}},
            "/v1/token": {"access_token": token, "token_type": "Bearer", "expires_in": 3600},
            IMPERSONATION: {"accessToken": token, "expireTime": "2100-01-01T00:00:00Z"},
        }[request.path]
        return Response(json.dumps(body if self.status == 200 else {}), self.status, mimetype="application/json")

    def guard(self, call):
        if f"Credential={self.valid}/" in call.headers.get("Authorization", ""):
            return None
        if call.headers.get("Authorization") == f"Bearer {self.valid}":
            return None
        return (400, "ExpiredToken") if "X-Amz-Date" in call.headers else 401


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A file with a key and a certificate for loopback. google-auth impersonates only over TLS."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=loopback")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2000, 1, 1), datetime(2100, 1, 1))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed, pem = builder.add_extension(address, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (file := tmp_path_factory.mktemp("tls") / "loopback.pem").write_bytes(secret + signed.public_bytes(pem))
    return str(file)


@pytest.fixture
def logins(certificate, monkeypatch):
    for variable in ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(variable, certificate)
    logins = Logins(certificate)
    threading.Thread(target=logins.server.serve_forever, args=(0.01,), daemon=True).start()
    yield logins
    logins.server.shutdown()


@pytest.fixture(scope="module")
def stock_item(tmp_path_factory):
    ocp.PyTreeCheckpointer().save(folder := tmp_path_factory.mktemp("stock") / "item", state_at(7))
    return files_below(folder) | {MARKER: b""}


def use_every_route(faulty, logins, stock_item):
    """Chunks in both directions, a stock checkpoint, and again once the token has been revoked."""
    faulty.fault, store, memory = logins.guard, open_store(faulty.url), memoryview(bytearray(9))
    for name, data in stock_item.items():
        store.write(f"item/{name}", data)
    assert_same(ck.load(f"{faulty.url}/item"), state_at(7))
    found_once, logins.valid = len(logins.requests), "revoked"
    store.write("chunk", memoryview(b"data"))
    assert memory[: store.read_into("chunk", memory)] == b"data"
    assert found_once < len(logins.requests) <= 2 * found_once <= 4


def without_keys(monkeypatch, **variables):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def sso_login(faulty, logins, tmp_path, monkeypatch):
    """What `aws configure sso` and `aws sso login` leave. Returns the file with the login's token."""
    (tmp_path / "config").write_text(
        "[profile lab]\nsso_session = lab\nsso_account_id = 111122223333\nsso_role_name = Trainer\n"
        f"[sso-session lab]\nsso_region = us-east-1\nsso_start_url = {logins.url}\n"
    )
    token = tmp_path / f"{hashlib.sha1(b'lab').hexdigest()}.json"
    token.write_text(json.dumps({"accessToken": "login", "expiresAt": "2100-01-01T00:00:00Z"}))
    for provider in ("credentials.SSOProvider", "tokens.SSOTokenProvider"):
        monkeypatch.setattr(f"botocore.{provider}._SSO_TOKEN_CACHE_DIR", str(tmp_path))
    without_keys(monkeypatch, AWS_CONFIG_FILE=tmp_path / "config", AWS_PROFILE="lab", AWS_ENDPOINT_URL_SSO=logins.url)
    return token


@on_s3
@pytest.mark.slow
def test_an_sso_profile_signs_every_request(faulty, logins, sso_login, stock_item):
    use_every_route(faulty, logins, stock_item)
    assert logins.requests[0][1] == {"role_name": "Trainer", "account_id": "111122223333"}


@on_s3
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["logged out", "no such role"])
def test_a_failed_sso_login_says_so_and_is_not_a_missing_file(faulty, logins, sso_login, fault):
    logins.status = 404
    if fault == "logged out":
        sso_login.unlink()
    with pytest.raises(ck.StorageError, match=r"have expired.*aws sso login"):
        open_store(faulty.url).exists("a")


@on_s3
@pytest.mark.slow
def test_an_expired_token_is_named_and_a_renewed_one_is_picked_up(faulty, logins, tmp_path, monkeypatch):
    def log_in(token):
        keys = f"aws_access_key_id = {token}\naws_secret_access_key = dummy\naws_session_token = {token}\n"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}")

    log_in("old")
    without_keys(monkeypatch, AWS_SHARED_CREDENTIALS_FILE=tmp_path / "credentials")
    store, faulty.fault, logins.valid = open_store(faulty.url), logins.guard, "new"
    for call in (store.exists, store.read):
        with pytest.raises(ck.StorageError, match=r"have expired.*ExpiredToken.*Log in again"):
            call("a")
    log_in("new")
    store.write("a", b"1")
    assert store.read("a") == b"1"


def use_google_credentials(faulty, monkeypatch, file):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setattr("ckptkeeper.storage.gcs._GOOGLE", faulty.endpoint)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "test")


@on_gcs
@pytest.mark.parametrize("kind", ["federated", "federated and impersonated", "impersonated"])
def test_federated_and_impersonated_credentials_sign_every_request(
    faulty, logins, stock_item, tmp_path, monkeypatch, kind
):
    (tmp_path / "identity").write_text("from-the-cluster")
    sts = {"audience": "//example.invalid/pool", "token_url": f"{logins.url}/v1/token"}
    federated = sts | {
        "type": "external_account",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "credential_source": {"file": str(tmp_path / "identity")},
    }
    user = sts | dict.fromkeys(("refresh_token", "client_id", "client_secret"), "dummy")
    impersonation = {"service_account_impersonation_url": logins.url + IMPERSONATION}
    source = {"source_credentials": user | {"type": "external_account_authorized_user"}}
    credentials = {
        "federated": federated,
        "federated and impersonated": federated | impersonation,
        "impersonated": {"type": "impersonated_service_account"} | source | impersonation,
    }
    (tmp_path / "credentials.json").write_text(json.dumps(credentials[kind]))
    use_google_credentials(faulty, monkeypatch, tmp_path / "credentials.json")
    use_every_route(faulty, logins, stock_item)
    assert logins.requests[-1][0] == (IMPERSONATION if "impersonated" in kind else "/v1/token")


@on_gcs
def test_a_credentials_file_that_is_missing_is_an_error_and_not_an_unsigned_request(faulty, tmp_path, monkeypatch):
    use_google_credentials(faulty, monkeypatch, tmp_path / "typo.json")
    with pytest.raises(ck.StorageError, match=r"typo\.json"):
        open_store(faulty.url).entries("")
    assert faulty.calls == []
