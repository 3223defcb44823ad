"""A checkpoint's manifest and the digests of a run's inputs, to detect corrupt checkpoints and changed inputs."""

from pathlib import Path

from verl_like.training.digests import FileDigests, digest_file, digest_files, fsync

Manifest = dict[str, list[int]]
"""For each file's relative path: its size, its checksum, and the `max_bytes` with which that was computed."""

_MAX_BYTES_PER_SHARD = 2**22
_MAX_BYTES_OF_SINGLE_FILE = 2**26


def digest_contents(location: str, *patterns: str) -> list[list[int]] | str:
    """Identify an input by its content: the digest of a file, or those of a directory's files that match `patterns`.

    A location that is not on this disk, such as a model on the Hub, is identified by its name.
    """
    path = Path(location).expanduser()
    if path.is_dir():
        files = sorted(file for pattern in patterns for file in path.glob(pattern))
        return [digest_file(file, _MAX_BYTES_PER_SHARD) for file in files]
    if path.is_file():
        return [digest_file(path, _MAX_BYTES_OF_SINGLE_FILE)]
    return location


def build_manifest(directory: Path, from_workers: FileDigests | None = None) -> Manifest:
    """Flush everything in a directory to disk and digest its files, except those for which the workers have done so."""
    digests = from_workers or {}
    for file in digests:
        if not file.exists():
            raise OSError(f"a worker wrote {file}, which is not here. Every node must share the run directory")
    others = [path for path in directory.rglob("*") if path not in digests]
    for path in (*others, directory):
        fsync(path)
    digests = digests | digest_files([path for path in others if path.is_file()])
    return {file.relative_to(directory).as_posix(): digest for file, digest in sorted(digests.items())}


def find_corrupt_file(directory: Path, files: Manifest) -> str | None:
    """Describe the first file that does not match its entry in `files`, or return None if all do."""
    for name, (*expected, max_bytes) in files.items():
        try:
            if digest_file(directory / name, max_bytes) != expected:
                return f"{name} has changed"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None
