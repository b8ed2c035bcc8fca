"""What only a bucket does: URLs, paging, throttling, lost answers and races."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import stores
from google.auth.exceptions import DefaultCredentialsError
from support import run_python

import ckptkeeper as ck
from ckptkeeper.storage import MARKER, open_store
from ckptkeeper.storage.bucket import BucketStore
from ckptkeeper.units import MiB


def at_first_write(server, act):
    """Does `act` while the next write is on its way."""

    def fault(call):
        if call.kind == "write":
            server.fault = None
            act()

    server.fault = fault


@pytest.mark.parametrize(
    "given", ["s3://bucket/a/b", "s3://bucket//a/b/", "S3://bucket/a/b\n", Path("s3://bucket/a/b")]
)
def test_a_url_has_one_spelling_even_after_pathlib(given):
    assert open_store(given).url == "s3://bucket/a/b"


@pytest.mark.parametrize("given", ["s3://", "gs://a b/c", "gs://bucket/../x", "az://bucket/a", "/home/me/gs:/bucket/a"])
def test_a_wrong_url_is_refused_and_never_taken_for_a_folder(given):
    with pytest.raises(ValueError, match=given):
        open_store(given)


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "ckptkeeper.storage.s3", raising=False)
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ck.StorageError, match=r"with its \[s3\] extra"):
        open_store("s3://bucket/run")


def test_a_local_store_imports_no_client():
    code = "import sys, ckptkeeper.storage as s; s.open_store('run'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "ckptkeeper.storage.local" in modules and not {"tensorstore", "botocore", "google.auth"} & set(modules)


def test_the_clients_take_the_standard_endpoint_variables(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:0/s3/")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    service = open_store("s3://bucket/run")._service
    assert (service.endpoint, service.client.meta.region_name) == ("http://127.0.0.1:0/s3", "eu-north-1")
    store = open_store(stores.new_run("gs", monkeypatch))
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", stores.server_for("gs").endpoint.removeprefix("http://"))
    open_store(store.url).write("a", b"1")
    assert store.read("a") == b"1"


def test_without_credentials_requests_go_unsigned_as_a_public_bucket_allows(faulty, monkeypatch):
    def find_none(*_args, **_options):
        raise DefaultCredentialsError

    open_store(faulty.url).write("a", b"")
    monkeypatch.setattr("google.auth.default", find_none)
    monkeypatch.setattr("boto3.Session.get_credentials", lambda session: None)
    monkeypatch.setattr("ckptkeeper.storage.gcs._GOOGLE", faulty.endpoint)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "STORAGE_EMULATOR_HOST"):
        monkeypatch.delenv(name)
    store = open_store(faulty.url)
    assert [entry.name for entry in store.entries("")] == ["a"]
    assert "Authorization" not in faulty.calls[-1].headers


def test_a_missing_bucket_is_an_error_and_not_an_empty_run(faulty):
    url = f"{faulty.scheme}://no-such-bucket/run"
    for call in (ck.Keeper, ck.load, lambda url: open_store(url).write("a", b"")):
        with pytest.raises(ck.StorageError, match=r"bucket 'no-such-bucket' does not exist.*create the bucket"):
            call(url)


def test_denied_access_is_an_error_at_once_and_not_an_empty_run(faulty):
    store, faulty.fault = open_store(faulty.url), lambda call: 403
    for call in (store.entries, store.exists, store.read, store.delete, lambda key: store.write(key, b"")):
        with pytest.raises(ck.StorageError, match=f"Access was denied to {faulty.url}/a.*Check the credentials"):
            call("a")
    assert sum("/a" in call.url or "%2Fa" in call.url for call in faulty.calls) == 5


@pytest.mark.parametrize("scheme", stores.EMULATED)
def test_an_endpoint_that_never_answers_is_named(scheme, monkeypatch):
    monkeypatch.setattr("ckptkeeper.storage.service.FIRST_CONTACT_SECONDS", 0)
    store = open_store(f"{scheme}://bucket/run")
    for call in (store.entries, lambda key: store.write(key, b"")):
        with pytest.raises(ck.StorageError, match=f"at {stores.NOWHERE}.*Check the endpoint"):
            call("a")


def test_throttling_that_lasts_is_an_error(faulty, monkeypatch):
    monkeypatch.setattr("ckptkeeper.storage.service.PATIENCE_SECONDS", 0)
    store, faulty.fault = open_store(faulty.url), lambda call: 503
    for call in (store.read, lambda key: store.read_into(key, memoryview(bytearray(1)))):
        with pytest.raises(ck.StorageError, match="Retrying did not help"):
            call("a")


def test_a_request_that_hangs_is_sent_again(faulty, monkeypatch):
    monkeypatch.setattr("ckptkeeper.storage.service.SILENCE_SECONDS", 0.2)
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", "impatient")  # so that it gets a client of its own
    store, written = open_store(faulty.url), threading.Event()
    at_first_write(faulty, written.wait)
    store.write("a", b"data")
    written.set()
    assert store.read("a") == b"data"


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "lose"])
def test_every_operation_outlasts_a_passing_fault_or_a_lost_answer(faulty, fault, tmp_path):
    store, memory = open_store(faulty.url), memoryview(bytearray(9))
    (tmp_path / "file").write_bytes(b"file")
    store.entries("")
    faulty.calls, faulty.fault = [], lambda call: fault if len(faulty.calls) % 2 else None
    store.write(f"{store.commits.begin('5', 'shadow')}/a", b"data")
    store.upload("5/b", tmp_path / "file")
    store.commits.publish("5", "shadow")
    assert store.replace("m", b"1", None) and store.replace("m", b"2", b"1")
    store.touch("m")
    assert memory[: store.read_into("5/a", memory)] == b"data"
    assert sorted(file[:2] for file in store.walk("")) == [("5/a", 4), ("5/b", 4), (f"5/{MARKER}", 0), ("m", 1)]


def test_a_large_upload_outlasts_lost_answers(faulty, tmp_path):
    (tmp_path / "file").write_bytes(data := bytes(range(256)) * (9 * MiB // 256))
    store = open_store(faulty.url)
    store.entries("")
    faulty.calls, faulty.fault = [], lambda call: "lose" if len(faulty.calls) in (2, 5) else None
    store.upload("file", tmp_path / "file")
    faulty.fault = None
    assert store.read("file") == data


@pytest.mark.parametrize("before", [None, b"old"])
def test_replace_loses_to_a_writer_that_comes_between_its_read_and_its_write(faulty, before):
    store = open_store(faulty.url)
    if before:
        store.write("m", before)
    at_first_write(faulty, lambda: store.replace("m", b"theirs", before))
    assert not store.replace("m", b"ours", before)
    assert store.read("m") == b"theirs"


def test_a_touch_on_its_way_does_not_bring_back_a_lease(faulty):
    store = open_store(faulty.url)
    store.write("lease", b"")
    at_first_write(faulty, lambda: store.delete("lease"))
    with pytest.raises(FileNotFoundError):
        store.touch("lease")
    assert not store.exists("lease")


def test_the_server_itself_enforces_conditions(bucket):
    service = (store := open_store(bucket))._service
    store.write("m", b"old")
    name = store._name("m")
    version = service.get(name)[1]
    assert store.replace("m", b"new", b"old")
    assert not service.put(name, b"stale", version)
    version = service.get(name)[1]
    store.delete("m")
    assert not service.put(name, b"back", version)
    assert not store.exists("m")


def test_a_marker_on_its_way_to_a_cleared_folder_is_taken_back(faulty):
    store = open_store(faulty.url)
    store.write(f"{store.commits.begin('5', 'shadow')}/a", b"")
    at_first_write(faulty, lambda: list(map(store.delete_tree, ["shadow", "5"])))
    with pytest.raises(FileNotFoundError):
        store.commits.publish("5", "shadow")
    assert store.walk("") == []


@pytest.fixture
def pages_of_three(faulty, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    monkeypatch.setattr(faulty.emulator, "page_size", 3, raising=False)


def test_listing_pages_and_costs_nothing_for_what_is_inside_the_folders(faulty, pages_of_three):
    store, names = open_store(faulty.url), sorted(f"{step}/c.{chunk}" for step in range(5) for chunk in range(4))
    for name in names:
        store.write(name, b"")
    faulty.calls = []
    assert sorted(entry.name for entry in store.entries("")) == list("01234")
    assert [call.kind for call in faulty.calls].count("list") == 2
    faulty.fault = lambda call: 503 if len(faulty.calls) % 2 else None
    assert [file.key for file in store.walk("")] == names


def test_a_marker_is_copied_last_and_deleted_first(faulty, pages_of_three):
    store = open_store(faulty.url)
    for name in ("_METADATA", "a/1", "a/2", "ckptkeeper-step.json", MARKER, "z/1", "z/2"):
        store.write(f"5/{name}", b"")
    faulty.calls = []
    store.commits.move("5", "aside", "shadow")
    copied, deleted = ([call.url for call in faulty.calls if call.kind == kind] for kind in ("write", "delete"))
    copied = [url for url in copied if "shadow" not in url]
    deleted = [url for url in deleted if not url.endswith("/") and "shadow" not in url]
    assert MARKER in copied[-1] and MARKER in deleted[0] and "ckptkeeper-step.json" in deleted[-1]
    assert (len(store.walk("aside")), store.walk("5")) == (7, [])


def test_a_slow_deletion_stops_when_someone_else_takes_the_folder_over(faulty, pages_of_three, monkeypatch):
    store, entries = open_store(faulty.url), BucketStore.entries
    for name in ("shadow/a", *(f"5/{chunk}" for chunk in range(9))):
        store.write(name, b"")
    monkeypatch.setattr(store, "entries", lambda folder: entries(store, folder) if store.exists("5/0") else [])
    store.delete_tree("5", "shadow")
    assert len(store.walk("5")) == 6


def test_folders_that_other_tools_store_as_objects_are_folders(bucket):
    store = open_store(bucket)
    for name in ("5/", "5/item/", "5/item/a"):
        store.write(name, b"")
    assert [entry[:2] for entry in store.entries("5")] == [("item", True)]
    assert [file[:2] for file in store.walk("5")] == [("5/item/a", 0)]
    store.delete_tree("5")
    assert store.walk("") == store.entries("5") == []


def test_a_forked_child_can_use_the_bucket_and_both_end(faulty):
    code = """
        import os, sys
        from ckptkeeper.storage import open_store
        store, memory = open_store(sys.argv[1]), memoryview(bytearray(9))
        store.write("parent", store.read("first"))
        if not (child := os.fork()):
            store.write("child", memory[: store.read_into("parent", memory)])
            store.delete("parent")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        store.delete("first")
    """
    (store := open_store(faulty.url)).write("first", b"data")
    run_python(code, faulty.url)
    assert ([file.key for file in store.walk("")], store.read("child")) == (["child"], b"data")
