"""Reading a file, and replacing one so that it is never seen half written."""

import os
import secrets
import shutil
from pathlib import Path

from hipgraph.errors import FormatError


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise FormatError(f"expected the path of a file, got {type(path).__name__}") from None


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise _failure("read", path, error) from None


def exists(path: Path) -> bool:
    """A broken link counts, so that reading it says what is wrong."""
    return os.path.lexists(path)


def listed(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise _failure("list", folder, error) from None


def write(path: Path, data: bytes) -> None:
    """Writes through a symbolic link, and keeps the permissions of a file that is already there."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a pipe or a device must not be replaced
        else:
            _replace(Path(os.path.realpath(path)), data)
    except (OSError, ValueError) as error:
        raise _failure("write", path, error) from None


def _replace(target: Path, data: bytes) -> None:
    temporary = target.with_name(f".hipgraph-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _failure(action: str, path: Path, error: Exception) -> FormatError:
    return FormatError(f"cannot {action} {str(path)!r}: {getattr(error, 'strerror', None) or error}")
