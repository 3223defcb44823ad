"""`verl-like plan`: prints a memory plan, and overrides that fit if the config does not."""

from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.config import Config
from verl_like.config.keys import format_value
from verl_like.errors import ConfigError
from verl_like.preflight.hardware import resolve_target_device
from verl_like.preflight.plan import Plan, make_plan
from verl_like.preflight.rollout_footprint import load_model_size
from verl_like.preflight.suggestion import suggest
from verl_like.preflight.workload import find_workload
from verl_like.roles.specs import model_source
from verl_like.training.checkpoint_writer import COPY_HEADROOM
from verl_like.training.memory import USABLE_MEMORY_FRACTION


def print_plan(config: Config) -> None:
    """Print the config's memory use and whether it fits. If it does not, suggest a parallel layout that does."""
    # Outside the `try`, since no other layout can fix an unknown device or a model that cannot be read.
    resolve_target_device(config)
    config = ModelResolver.for_preflight(config).config
    load_model_size(model_source(config), "lm")
    workload = find_workload(config)
    try:
        plan = make_plan(config, workload=workload)
    except ConfigError as error:
        print(f"This layout cannot work: {str(error).removesuffix(' `verl-like plan` suggests a layout.')}")
    else:
        print(_format_plan(plan))
        budget = f"{USABLE_MEMORY_FRACTION:.0%} of {_gib(plan.device_memory)} GiB"
        if plan.host_memory:
            budget += f" per device, and {_gib(plan.host_memory)} GiB of CPU memory per node"
        else:
            print("Set plan.host_memory_gb to check each node's CPU memory too.")
        if not plan.shortage:
            return print(f"It fits in {budget}.")
        print(f"It does not fit in {budget}: {plan.shortage}.")
    if (changes := suggest(config, workload)) is None:
        return print("No layout fits. Try shorter sequences, or more device or CPU memory.")
    print("This fits:", *(f"{key}={format_value(value)}" for key, value in changes.items()), sep="\n  ")


def _format_plan(plan: Plan) -> str:
    """Format each role's memory in each phase as a table, followed by the costs of weight sync and checkpoints."""
    roles = list(dict.fromkeys(role for phase in plan.phases for role in phase.memory))
    rows = [["pool", "phase", *roles, "total", "host"]]
    for phase in plan.phases:
        cells = [_gib(phase.memory[role]) if role in phase.memory else "" for role in roles]
        rows.append([phase.pool, phase.name, *cells, _gib(phase.total), _gib(phase.host)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{plan.parameters / 1e9:.3g} B parameters. Peak GiB per device, and in its node's CPU memory (host):", ""]
    for row in rows:
        labels = [cell.ljust(width) for cell, width in zip(row[:2], widths[:2], strict=True)]
        sizes = [cell.rjust(width) for cell, width in zip(row[2:], widths[2:], strict=True)]
        lines.append("  ".join(labels + sizes))
    lines.append("")
    for name, role in plan.roles.items():
        lines.append(f"{name}: {role}")
    for fleet in plan.fleets:
        whose = "" if fleet.policies == ["actor"] else f" of the {' or the '.join(fleet.policies)}"
        lines.append(
            f"A weight sync{whose} moves {_gib(fleet.sync_bytes)} GiB to each of {fleet.replicas} replica(s): "
            f"{_gib(fleet.sync_bytes * fleet.replicas)} GiB in all."
        )
    lines.append(
        f"An asynchronous checkpoint save copies {_gib(plan.checkpoint_staging_bytes)} GiB more to CPU memory, if "
        f"{COPY_HEADROOM} times that is free. Otherwise training waits for the disk."
    )
    return "\n".join(lines)


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f}"
