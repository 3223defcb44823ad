"""The spelling of a dataset: `FOLDER[:SPLIT]`, or `hf:OWNER/NAME[/SUBSET][:SPLIT][@REVISION]`."""

import re
from dataclasses import dataclass

from verl_like.errors import DataError

HUB_PREFIX = "hf:"
_REPOSITORY = r"(?P<place>\w[\w.-]*(?:/\w[\w.-]*)?)"
_SPLIT = r"(?::(?P<split>\w[\w.-]*)(?:\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?)?"
_LOCAL_NAME = re.compile(rf"(?P<place>.+?){_SPLIT}", re.DOTALL)
_HUB_NAMES = (
    re.compile(rf"hf:{_REPOSITORY}(?:/(?P<subset>[^:@]+))?{_SPLIT}(?:@(?P<revision>[\w./-]+))?"),
    # The address that the Hub's pages give for pandas.
    re.compile(rf"hf://datasets/{_REPOSITORY}(?:@(?P<revision>[\w.-]+))?(?:/(?P<subset>[^:@]+))?{_SPLIT}"),
)


@dataclass(frozen=True)
class DatasetName:
    """The parts of a dataset's name."""

    place: str  # A folder, or a repository on the Hub.
    subset: str | None = None  # A configuration of the repository, or a folder or a file in it.
    split: str | None = None
    start: str | None = None  # Of a slice of the split, as in train[:100] and train[90%:].
    stop: str | None = None
    revision: str | None = None

    def select_rows(self, num_rows: int) -> range:
        """Compute the rows of the slice. A percentage is rounded to the nearest row, as `datasets` does."""

        def to_index(bound: str | None) -> int | None:
            if bound is None:
                return None
            return round(int(bound[:-1]) * num_rows / 100) if bound.endswith("%") else int(bound)

        return range(num_rows)[to_index(self.start) : to_index(self.stop)]


def parse_local_name(name: str) -> DatasetName:
    """Split a folder from the split that follows it."""
    match = _LOCAL_NAME.fullmatch(name)
    return DatasetName(**match.groupdict()) if match else DatasetName(name)


def parse_hub_name(name: str) -> DatasetName:
    """Parse a name that starts with `hf:`."""
    for pattern in _HUB_NAMES:
        if match := pattern.fullmatch(name):
            return DatasetName(**match.groupdict())
    raise DataError(
        f"{name} is not the name of a dataset on the Hub. Write hf:OWNER/NAME[/SUBSET][:SPLIT][@REVISION], "
        "such as hf:openai/gsm8k/main:train."
    )


def looks_like_hub_name(name: str) -> bool:
    """Tell whether a path that does not exist has the form OWNER/NAME."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))
