"""A dataset's files, in a local folder or on the Hugging Face Hub."""

import glob
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from verl_like.errors import DataError
from verl_like.output import BACKUP_DIR_PATTERN

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"


@dataclass(frozen=True)
class Repository:
    """A folder of a dataset's files."""

    name: str  # As the user spells it.
    root: Path
    files: list[str]  # Relative to the root, with slashes.

    def fetch(self, files: Sequence[str]) -> list[Path]:
        """Return the local paths of some of the files."""
        return [self.root / file for file in files]


@dataclass(frozen=True)
class HubRepository(Repository):
    """One commit of a dataset on the Hub. Its root is a snapshot in the Hub's cache, which holds what was fetched."""

    repo_id: str

    @property
    def commit(self) -> str:
        return self.root.name

    def fetch(self, files: Sequence[str]) -> list[Path]:
        if missing := [file for file in files if not (self.root / file).exists()]:
            logger.info("Downloading %d of the files of %s", len(missing), self.name)
            _download(self.repo_id, self.commit, missing)
        return super().fetch(files)


class _HiddenProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def open_folder(folder: Path) -> Repository:
    """List a local folder."""
    return Repository(str(folder), folder, _list_visible(_list_folder(folder)))


def open_hub_repository(repo_id: str, revision: str | None) -> HubRepository:
    """Resolve a revision to its commit, and list that. Where the Hub cannot be reached, its cache stands in."""
    import huggingface_hub

    root = _download(repo_id, revision, [CARD_FILE], tqdm_class=_HiddenProgressBar)
    try:
        files = huggingface_hub.list_repo_files(repo_id, repo_type="dataset", revision=root.name)
    except Exception:  # The Hub's client raises many types.
        logger.info("The Hub cannot be reached, so only the cached files of %s are read.", repo_id)
        files = _list_folder(root)
    return HubRepository(f"hf:{repo_id}", root, _list_visible(files), repo_id)


def _download(repo_id: str, revision: str | None, files: Sequence[str], **options: Any) -> Path:
    """Download those of the files that the revision has, and return the snapshot's folder."""
    from huggingface_hub import snapshot_download

    with _explain_hub_errors(repo_id, revision):
        patterns = list(map(glob.escape, files))
        return Path(
            snapshot_download(repo_id, repo_type="dataset", revision=revision, allow_patterns=patterns, **options)
        )


@contextmanager
def _explain_hub_errors(repo_id: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise DataError(f"hf:{repo_id} is gated. Ask for access on its page, and set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        raise DataError(
            f"The Hub has no dataset {repo_id}. Check the name, or set HF_TOKEN if it is private."
        ) from None
    except errors.RevisionNotFoundError:
        raise DataError(f"hf:{repo_id} has no revision {revision}. Give a branch, a tag or a commit.") from None
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise DataError(f"hf:{repo_id} is not in the Hub's cache, and cannot be downloaded: {cause}") from None


def _list_folder(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()]


def _list_visible(files: list[str]) -> list[str]:
    """Sort the files, without those that are hidden or set aside."""

    def is_hidden(part: str) -> bool:
        return part.startswith((".", "__MACOSX")) or bool(BACKUP_DIR_PATTERN.fullmatch(part))

    return sorted(file for file in files if not any(map(is_hidden, file.split("/"))))
