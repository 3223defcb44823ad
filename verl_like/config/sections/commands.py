"""The keys of the commands plan, doctor, export and host."""

from dataclasses import dataclass

from verl_like.config.keys import key


@dataclass
class PlanConfig:
    """The `plan` section: the hardware that `verl-like plan` sizes a run for."""

    device_memory_gb: float | None = key(
        None, "For verl-like plan, the GiB of memory on each device; null is this machine's.", above=0
    )
    host_memory_gb: float | None = key(
        None,
        "For verl-like plan, the GiB of CPU memory on each node; null is this machine's, if its device is used.",
        above=0,
    )


@dataclass
class DoctorConfig:
    """The `doctor` section, for `verl-like doctor`."""

    output: str | None = key(None, "A JSON file to which verl-like doctor writes the result of each check.")


@dataclass
class ExportConfig:
    """The `export` section, for `verl-like export`."""

    checkpoint: str | None = key(
        None,
        "What verl-like export reads: a run for its latest checkpoint, a global_step_N, best_model, final_model, or an "
        "earlier export.",
    )
    output: str | None = key(None, "The directory that verl-like export creates.")
    role: str = key("actor", "The role whose weights are exported.")
    adapter: bool = key(False, "Export only the LoRA adapter, and not the merged model.")
    dtype: str | None = key(
        None,
        "The dtype of every exported model; null is model.dtype, or float32 under LoRA.",
        choices=("bfloat16", "float16", "float32"),
    )
    show_prompt: bool = key(
        True, "Put what the training prompts share, such as the system prompt, in the card of every exported model."
    )
    push_to_hub: str | None = key(None, "The OWNER/NAME on the Hugging Face Hub to which verl-like export pushes.")
    private: bool = key(True, "Create the repository of export.push_to_hub as private, and refuse a public one.")


@dataclass
class HostConfig:
    """The `host` section, for the multi-tenant LoRA training of `verl-like host`."""

    directory: str | None = key(
        None, "The directory that verl-like host watches: each NAME/run.yaml in it is one LoRA run."
    )
    stay: bool = key(True, "Keep waiting for new runs after every run has ended.")
    max_useless_steps: int = key(10, "Evict a run after this many consecutive steps with no gradient.", at_least=1)
