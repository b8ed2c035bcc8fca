"""Runs a command beside a throwaway SeaweedFS, an S3 server that checks signatures and stores on disk.

python scripts/with_s3.py python scripts/with_env.py -m pytest

The command gets the AWS_* variables for it, TEST_S3_ENDPOINT, and an empty bucket, s3://checkpoints. The server
listens on loopback only, sends no telemetry, and keeps its data in the temporary folder until the command ends.
It is `weed` from PATH, or else it is installed from conda-forge with micromamba.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VERSION = "4.18"
BUCKET = "checkpoints"
KEY = "dummy"
LOOPBACK = "127.0.0.1"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
_START_SECONDS = 120


def find_weed() -> str:
    folder = ROOT / f".venv-seaweedfs-{VERSION}"
    if found := shutil.which("weed") or shutil.which("weed", path=folder / "bin"):
        return found
    if not shutil.which("micromamba"):
        sys.exit("This needs SeaweedFS's `weed` on PATH, or micromamba to install it with.")
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(folder), "--override-channels"]
    if subprocess.run([*create, "--channel", "conda-forge", f"seaweedfs={VERSION}"]).returncode:
        sys.exit("Installing SeaweedFS failed: see micromamba's message above.")
    return str(folder / "bin" / "weed")


@contextmanager
def seaweedfs() -> Iterator[dict[str, str]]:
    """Yields the environment variables that lead to the server."""
    weed, ports = find_weed(), dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    with tempfile.TemporaryDirectory(prefix="seaweedfs-") as folder:
        identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": KEY}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "dir": folder,
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 1000,
            "filer.localSocket": f"{folder}/filer.sock",
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
        with Path(folder, "log").open("w") as log:
            server = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            _wait_for(server, ports["s3.port"], Path(folder, "log"))
            master = f"-master={LOOPBACK}:{ports['master.port']}.{ports['master.port.grpc']}"
            script = f"s3.bucket.create -name {BUCKET}\n"
            subprocess.run(
                [weed, "shell", master],
                input=script,
                text=True,
                capture_output=True,
                check=True,
                timeout=_START_SECONDS,
            )
            endpoint = f"http://{LOOPBACK}:{ports['s3.port']}"
            yield {
                **dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "TEST_S3_ENDPOINT"), endpoint),
                **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), KEY),
                **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
                "AWS_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()  # its data is thrown away, and a clean stop takes ten seconds
            server.wait()
            for name, port in ports.items():  # no option moves these
                Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def _wait_for(server: subprocess.Popen[bytes], port: int, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.1)
    sys.exit(f"SeaweedFS did not start. The end of its log:\n{log.read_text()[-3000:]}")


def main(command: list[str]) -> int:
    if not command:
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the server is stopped
    with seaweedfs() as variables:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        return subprocess.run(command, env=inherited | variables).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
