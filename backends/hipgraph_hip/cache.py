"""The disk cache of compiled kernels and tuning results. Whatever goes wrong with it only costs time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from hipgraph_hip.runtime.interface import Compiler
from hipgraph_hip.target import Target

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("HIPGRAPH_CACHE_DIR") or platformdirs.user_cache_path("hipgraph"))


def cached(kind: str, key: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """The entry for `key`, made and saved first if it is missing or damaged."""
    path = cache_folder() / kind / hashlib.sha256("\0".join(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    content = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renaming is atomic, so processes that race each leave a whole entry.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "entry")
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
    return content


def compile_all(compiler: Compiler, target: Target, sources: Sequence[str]) -> list[bytes]:
    """A binary for each source, from the cache or else compiled side by side."""
    identity = compiler.identity(target)

    def binary(source: str) -> bytes:
        return cached("kernels", (identity, target.arch, source), lambda: compiler.compile(source, target))

    distinct = list(dict.fromkeys(sources))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        binaries = dict(zip(distinct, pool.map(binary, distinct), strict=True))
    return [binaries[source] for source in sources]
