"""Saving and restoring one role. Its workers write the files, while the controller goes on."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_like.errors import UserError
from verl_like.training.digests import FileDigests
from verl_like.training.engine import HF_MODEL_DIR
from verl_like.training.file_workers import THIS_PROCESS, FileWorkers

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
                self.wait_for_save()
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
        self.wait_for_save()

    def wait_for_save(self, cancelled: Future[None] | None = None) -> FileDigests:
        """Wait until every rank has written, and return the digests of their files. Any thread may, while they train.

        Raises WorkerLost for a rank that is gone, and OSError if one fails or is late, or once `cancelled` is done.
        """
        return {
            file: digest for digests in self._wait_for("end_of_save", (), cancelled) for file, digest in digests.items()
        }

    @property
    def file_workers(self) -> FileWorkers:
        """The ranks, to share work on files. If they are only one or may be stuck, this process does it."""
        pool = self._model.workers.pool
        return FileWorkers(pool.size, self._map) if pool.size > 1 and pool.is_healthy else THIS_PROCESS

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return [result for results in self._wait_for("map_files", (function, items)) for result in results]

    def _wait_for(self, method: str, arguments: tuple[Any, ...], cancelled: Future[None] | None = None) -> list[Any]:
        """Call each rank once, and return the values with which their background work ends."""
        workers = self._model.workers
        unfinished = f"the {self._model.name}'s workers did not finish writing"
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # Which leaves the thread's own loop set.
            loop = runner.get_loop()
            call = loop.create_task(workers.call_in_background(method, *arguments, timeout=workers.pool.timeout))

            def cancel(_: object) -> None:
                with suppress(RuntimeError):  # The wait is over, and its loop is closed.
                    loop.call_soon_threadsafe(call.cancel)

            if cancelled:
                cancelled.add_done_callback(cancel)
            try:
                outcomes = loop.run_until_complete(call)
            except asyncio.CancelledError:
                raise OSError(unfinished) from None
            except TimeoutError as error:
                raise OSError(f"{unfinished}: {error}") from None
        if errors := [outcome.error for outcome in outcomes if outcome.error]:
            raise OSError(errors[0])
        return [outcome.value for outcome in outcomes]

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
