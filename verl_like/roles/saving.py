"""Saving and restoring one role. Its workers write the files, while the controller goes on."""

import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_like.errors import UserError
from verl_like.training.engine import HF_MODEL_DIR

if TYPE_CHECKING:
    from verl_like.roles.model import Model


class ModelCheckpointer:
    """Has a model's workers write and read its folder of a checkpoint."""

    def __init__(self, model: "Model") -> None:
        self._model = model

    def save(self, directory: Path, wait: bool = True) -> dict[str, Any]:
        """Write the weights and optimizer, and return the JSON state that `load` needs beside them.

        A frozen model that never changed writes no files. Without `wait`, call `wait_for_save` before using them.
        """
        model = self._model
        model.runner.fit_to_memory()
        has_weights = bool(model.version or model.spec.optim)
        if has_weights:
            model.workers.save(directory)
            if wait:
                self.wait_for_save(threading.Event())
        return {
            "has_weights": has_weights,
            "version": model.version,
            "token_budget": model.runner.token_budget,
            "backend": model.spec.parallel.backend,
            "base_quantization": self._base_quantization(),
        }

    def export(self, directory: Path) -> None:
        """Write only the Hugging Face model, with no optimizer or master weights."""
        self._model.workers.export(directory)
        self.wait_for_save(threading.Event())

    def wait_for_save(self, cancelled: threading.Event) -> None:
        """Wait until every rank has written, or raise OSError. Any thread may, while the workers train on."""
        workers = self._model.workers
        deadline = time.monotonic() + workers.pool.timeout
        while True:
            by_rank = workers.poll("save_status")
            if all(is_done for is_done, _ in by_rank):
                break
            if cancelled.wait(0.01 if workers.pool.size == 1 else 0.05) or time.monotonic() > deadline:
                raise OSError(f"the {self._model.name}'s workers did not finish writing")
        if errors := [error for _, error in by_rank if error]:
            raise OSError(errors[0])

    def load(self, directory: Path, state: dict[str, Any]) -> None:
        """Restore what `save` wrote and returned, in any parallel layout of the same backend."""
        model = self._model
        if state["has_weights"]:
            if (backend := state["backend"]) != model.spec.parallel.backend:
                raise UserError(
                    f"{directory} was saved by {backend}. Set {model.spec.parallel.role}.strategy={backend} to resume, "
                    f"or start a new run from its weights with model.path={directory / HF_MODEL_DIR}."
                )
            if (quantization := state.get("base_quantization")) != self._base_quantization():
                raise UserError(
                    f"{directory} was trained with quantization={quantization or 'null'} among its model's keys. "
                    "Set it back, or use a new trainer.default_local_dir."
                )
            model.workers.load(directory)
        model.restore_version(state["version"])
        model.runner.restore_budget(state["token_budget"])

    def _base_quantization(self) -> str | None:
        adapter = self._model.spec.adapter
        return adapter.base_quantization if adapter else None
