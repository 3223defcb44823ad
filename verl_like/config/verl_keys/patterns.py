"""The patterns in which the tables name keys. A pattern lists its keys, so that it never matches a mistyped one.

`{a,b}` is either, and a word in capitals is any of its `SECTIONS`. A final `.*` takes in all that is under a key: it is
for the dictionaries that verl hands to another program, whose entries it does not know either.
"""

import re
from collections.abc import Iterator
from itertools import product

ROLES = ("actor", "ref", "critic")
TEACHER = "distillation.teacher_models.NAME"
_NAMED_TEACHER = re.compile(r"^distillation\.teacher_models\.[^.]+")
_MAX_SECTION_DEPTH = 8

# `actor.engine` is the section of Megatron Lite, and of whichever engine verl's SFT trainer has.
_FSDP = ("ROLE.{fsdp_config,fsdp,model.fsdp_config}", "actor.engine", "{model,reward_model.model}.fsdp_config")
SECTIONS: dict[str, tuple[str, ...]] = {
    "ROLE": ROLES,
    "MODEL": ("model", "critic.model"),
    "FSDP": _FSDP,
    "MEGATRON": ("ROLE.megatron", "actor.engine"),
    "VEOMNI": ("ROLE.veomni", "actor.engine"),
    "TORCHTITAN": ("ROLE.torchtitan", "actor.engine"),
    "ENGINE": ("FSDP", "MEGATRON", "VEOMNI", "TORCHTITAN"),
    "TRANSFORMER": ("ROLE.megatron.override_transformer_config",),
    "TEACHER": (TEACHER,),
    "SCORER": ("reward.reward_model.rollout", "reward_model.rollout", "TEACHER.inference"),
    "SERVER": ("rollout", "SCORER"),
}
_ALTERNATIVES = re.compile(rf"\{{([^{{}}]*)\}}|\b({'|'.join(SECTIONS)})\b")


def expand(*patterns: str) -> list[str]:
    """List the keys that the patterns name. A final `.*` is kept."""
    names: list[str] = []
    for pattern in patterns:
        parts: list[list[str]] = []
        end = 0
        for match in _ALTERNATIVES.finditer(pattern):
            alternatives = SECTIONS[match[2]] if match[2] else match[1].split(",")
            parts += [[pattern[end : match.start()]], expand(*alternatives)]
            end = match.end()
        names += map("".join, product(*parts, [pattern[end:]]))
    return list(dict.fromkeys(names))


def iter_sections(name: str) -> Iterator[str]:
    """Yield a dotted key and then the sections that hold it, innermost first."""
    yield name
    parts = name.split(".", _MAX_SECTION_DEPTH)
    for length in range(len(parts) - 1, 0, -1):
        yield ".".join(parts[:length])


def table_name(name: str) -> str:
    """Return a key as the tables spell it, which is without the name that the user gave a teacher."""
    return _NAMED_TEACHER.sub(TEACHER, name)
