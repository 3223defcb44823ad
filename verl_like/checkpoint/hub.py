"""Pushing an exported model to the Hugging Face Hub, as one commit."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from verl_like.checkpoint.card_snippets import point_at_repository
from verl_like.checkpoint.model_card import CARD_FILE
from verl_like.checkpoint.model_files import list_files
from verl_like.checkpoint.publishing import read_public_adapter_config
from verl_like.config.secrets import register_secret, sanitize_text
from verl_like.errors import ConfigError, UserError
from verl_like.models.lora.adapter import CONFIG_FILE as ADAPTER_CONFIG_FILE

# What Transformers or PEFT would load in place of a newer push's weights, or on top of them.
_WEIGHTS_FILE = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?|config\.json"
    r"|(lora_adapter/)?adapter_(model\.safetensors|model\.bin|config\.json)"
)


class HubRepository:
    """The model repository that `export.push_to_hub` names. Constructing this checks only its name and the token's."""

    def __init__(self, repo_id: str, must_be_private: bool) -> None:
        self._repo_id, self._must_be_private = repo_id, must_be_private
        self._key = f"export.push_to_hub={repo_id}"
        try:
            validate_repo_id(repo_id)
        except HFValidationError as error:
            raise ConfigError(f"{self._key} must be OWNER/NAME. {error}") from None
        if "/" not in repo_id:
            raise ConfigError(f"{self._key} must be OWNER/NAME, where the owner is you or your organization.")
        if not (token := get_token()):
            raise UserError(f"{self._key} needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        register_secret(token)
        self._api = HfApi(token=token, library_name="verl-like")
        self.is_private = must_be_private

    @property
    def url(self) -> str:
        """The repository's page."""
        return f"{self._api.endpoint}/{self._repo_id}"

    def prepare(self) -> None:
        """Create the repository if there is none, which is the only sure test of the token's right to, and check it."""
        with self._explain_errors():
            self._api.create_repo(self._repo_id, private=self._must_be_private, exist_ok=True)
            self._api.auth_check(self._repo_id, write=True)
            self._list_files_if_allowed()

    def push(self, model_dir: Path, message: str) -> None:
        """Commit a model directory's files, and with them the removal of any weights that they replace."""
        names = list_files(model_dir)
        card = point_at_repository((model_dir / CARD_FILE).read_text(encoding="utf-8-sig"), self._repo_id)
        rewritten = {CARD_FILE: card.encode()}
        for name in names:
            if Path(name).name == ADAPTER_CONFIG_FILE:
                rewritten[name] = json.dumps(read_public_adapter_config(model_dir / name), indent=2).encode()
        with self._explain_errors():
            added = [CommitOperationAdd(name, rewritten.get(name, model_dir / name)) for name in names]
            stale = [name for name in self._list_files_if_allowed() if _WEIGHTS_FILE.fullmatch(name)]
            deleted = [CommitOperationDelete(name) for name in stale if name not in names]
            self._api.create_commit(self._repo_id, [*deleted, *added], commit_message=message)

    def _list_files_if_allowed(self) -> list[str]:
        """List the repository's files. Refuse a public one unless that is wanted: `create_repo` leaves it public."""
        info = self._api.model_info(self._repo_id)
        self.is_private = bool(info.private)
        if self._must_be_private and not self.is_private:
            raise UserError(
                f"{self._key} is a public repository. Set export.private=false to publish the model there, or name "
                "another, or make it private on the Hub."
            )
        return [file.rfilename for file in info.siblings or ()]

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # The Hub's client, its HTTP library and Xet each raise their own types.
            raise UserError(f"{self._key}: {self._describe_failure(error)}") from None

    def _describe_failure(self, error: BaseException) -> str:
        error = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        cause = sanitize_text(" ".join(str(error).split()))[:400] or type(error).__name__
        if isinstance(error, OfflineModeIsEnabled) or constants.HF_HUB_OFFLINE:
            return "HF_HUB_OFFLINE is set. Unset it."
        if not isinstance(error, HfHubHTTPError):
            return f"nothing could be sent to {self._api.endpoint} ({cause}). Check the network, and HF_ENDPOINT."
        status = error.response.status_code
        if status == 401:
            return "the Hub does not accept the token (401). Run `hf auth login`, or correct HF_TOKEN, which wins."
        if status in (403, 404):
            reason = sanitize_text(error.server_message or "no reason given")[:200]
            return f"the token may not write there ({status}: {reason}). Check the owner's name, and the token's scope."
        return f"the Hub answered {status} ({cause}). Try again later."
