"""The fate of each of verl's config keys: renamed, translated, of no effect, or unsupported.

docs/migrating.md is generated from the tables here.
"""

from verl_like.config.verl_keys.lookup import has_no_effect, is_listed, known_names
from verl_like.config.verl_keys.no_effect import NO_EFFECT
from verl_like.config.verl_keys.renamed import DUPLICATES, PREFIX, PREFIXED, RENAMED, native_name, native_value
from verl_like.config.verl_keys.translation import TRANSLATED, translate
from verl_like.config.verl_keys.unsupported import UNSUPPORTED

__all__ = [
    "DUPLICATES",
    "NO_EFFECT",
    "PREFIX",
    "PREFIXED",
    "RENAMED",
    "TRANSLATED",
    "UNSUPPORTED",
    "has_no_effect",
    "is_listed",
    "known_names",
    "native_name",
    "native_value",
    "translate",
]
