"""The reference figures from verl, in tests/reference/."""

from pathlib import Path

REFERENCE_DIR = Path(__file__).parents[1] / "reference"
VERL_MATHS = REFERENCE_DIR / "verl-0.9.1-maths.json"
VERL_KEYS = REFERENCE_DIR / "verl-keys.tsv"
