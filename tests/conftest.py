import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.tools import CHECKOUT, always_building

# Each core has a worker of its own, which inherits this. Their threads would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder of public files beside the checkout, such as hipDNN's own graphs."""
    folder = CHECKOUT.parent / "shared"
    if not folder.is_dir():
        pytest.skip(f"there are no public files in {folder}")
    return folder


@pytest.fixture(scope="session", autouse=True)
def temporary_kernel_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Keeps the tests, and the processes that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch, always_building():
        patch.setenv("HIPGRAPH_CACHE_DIR", str(tmp_path_factory.mktemp("kernel-cache")))
        yield
