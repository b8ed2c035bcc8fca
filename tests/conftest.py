import os
import tempfile

# Eight CPU devices stand in for a mesh. Child processes inherit this.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
for name in [name for name in os.environ if name.startswith(("SLURM_", "CKPTKEEPER_"))]:
    del os.environ[name]

import jax  # noqa: E402
import pytest  # noqa: E402
from fake_gpu import FakeGpu  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from ckptkeeper.arrays import fetching, launching  # noqa: E402
from ckptkeeper.triggers import lifetime  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

HAS_GPU = jax.default_backend() == "gpu"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def private_temporary_folder(tmp_path_factory):
    """Trainers find one another through the temporary folder, and other programs' trainers must not count."""
    os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path_factory.mktemp("tmp"))


@pytest.fixture(autouse=True)
def close_keepers():
    yield
    lifetime.close_all()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes arrays of a few hundred bytes take the paths that large ones do."""
    monkeypatch.setattr("ckptkeeper.saving.saver.LARGEST_CHUNK", 256)
    monkeypatch.setattr("ckptkeeper.saving.cutting._ONE_FILE", 32)
    monkeypatch.setattr("ckptkeeper.restoring.filling._SMALL", 300)
    for module in ("placement", "plan"):
        monkeypatch.setattr(f"ckptkeeper.saving.{module}.SMALL_CHUNK", 100)
    monkeypatch.setattr("ckptkeeper.saving.encoding.WORTH_LINKING", 96)
    monkeypatch.setattr("ckptkeeper.saving.encoding._WORTH_COMPRESSING", 160)


@pytest.fixture
def accelerator(monkeypatch):
    """Sends CPU devices down the accelerator's paths. Returns their memory statistics, for the test to change."""
    stats = {
        "bytes_limit": 2**31,
        "pool_bytes": 2**31,
        "bytes_in_use": 0,
        "peak_bytes_in_use": 2**30,
        "largest_free_block_bytes": 0,
        "largest_alloc_size": 2**20,
    }
    monkeypatch.setattr("ckptkeeper.arrays.devices.is_accelerator", lambda device: True)
    monkeypatch.setattr("ckptkeeper.arrays.devices.memory_stats", lambda device: stats)
    yield stats
    lifetime.close_all()
    launching.compiler.wait()
    fetching._fetcher_for.cache_clear()


@pytest.fixture
def gpu(accelerator, monkeypatch):
    """A model of a GPU, with its queue, allocator and driver."""
    model = FakeGpu(monkeypatch)
    yield model
    model.finish_steps()
    lifetime.close_all()
    fetching._driver.cache_clear()
