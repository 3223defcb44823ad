"""A plan as text."""

from verl_like.config import Config
from verl_like.config.verl_keys import spelled
from verl_like.errors import ConfigError
from verl_like.preflight.plan import Plan, make_plan, shape_of, target
from verl_like.preflight.suggestion import suggest
from verl_like.preflight.workload import find_workload
from verl_like.roles.specs import model_source
from verl_like.training.checkpoint_writer import COPY_HEADROOM
from verl_like.training.memory import USABLE_MEMORY_FRACTION


def print_plan(config: Config) -> None:
    target(config), shape_of(model_source(config), "lm")  # What no layout can mend is an error.
    workload = find_workload(config)
    try:
        plan = make_plan(config, workload=workload)
    except ConfigError as error:
        print(f"This layout cannot work: {str(error).removesuffix(' `verl-like plan` suggests a layout.')}")
    else:
        print(_table(plan))
        room = f"{USABLE_MEMORY_FRACTION:.0%} of {_gib(plan.device_memory)} GiB"
        if plan.host_memory:
            room += f" a device, and {_gib(plan.host_memory)} GiB a host"
        else:
            print("Give plan.host_memory_gb, and the host's memory is checked too.")
        if not plan.shortage:
            return print(f"It fits in {room}.")
        print(f"It does not fit in {room}: {plan.shortage}.")
    if (changes := suggest(config, workload)) is None:
        return print("No layout fits. Try shorter sequences, or larger devices or hosts.")
    print("This fits:", *(f"{key}={spelled(value)}" for key, value in changes.items()), sep="\n  ")


def _table(plan: Plan) -> str:
    roles = list(dict.fromkeys(role for phase in plan.phases for role in phase.memory))
    rows = [["pool", "phase", *roles, "total", "host"]]
    for phase in plan.phases:
        cells = [_gib(phase.memory[role]) if role in phase.memory else "" for role in roles]
        rows.append([phase.pool, phase.name, *cells, _gib(phase.total), _gib(phase.host)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{plan.parameters / 1e9:.3g} B parameters. GiB on the fullest device, and on its node's host:", ""]
    lines += ["  ".join(f"{cell:{'<' if at < 2 else '>'}{widths[at]}}" for at, cell in enumerate(row)) for row in rows]
    lines.append("")
    for name, role in plan.roles.items():
        lines.append(f"{name}: {role}")
    if plan.replicas:
        lines.append(
            f"A weight sync moves {_gib(plan.sync_bytes)} GiB to each of {plan.replicas} replica(s): "
            f"{_gib(plan.sync_bytes * plan.replicas)} GiB in all."
        )
    lines.append(
        f"A save copies {_gib(plan.checkpoint_copy)} GiB more to a host that has {COPY_HEADROOM} times that free, and "
        "training goes on. Otherwise training waits for the disk."
    )
    return "\n".join(lines)


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f}"
