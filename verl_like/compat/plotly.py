"""The plotly.js bundle inside the plotly package.

Both uses of its internals here fall back to slower code that works with any version, so they need no version guard.
"""

import re
from importlib.metadata import distribution
from pathlib import Path

_BUNDLE = "plotly/package_data/plotly.min.js"
# The license comment, and the body of the UMD wrapper's factory function.
_UMD_WRAPPER = r"(/\*\*.*?\*/\n)\(\s*function\(root, factory\).{,400}?\(\) => \{\n(.*)return Plotly;\s*\}\)\);\s*"


def read_plotly_js() -> str:
    """Read the source of plotly.js, without its UMD wrapper if that has the known form.

    The public `plotly.offline.get_plotlyjs` would import plotly into the driver just to read this file. It also keeps
    the wrapper, which makes a browser parse the 5 MB a second time.
    """
    try:
        source = Path(str(distribution("plotly").locate_file(_BUNDLE))).read_text("utf-8")
    except FileNotFoundError:
        from plotly.offline import get_plotlyjs

        source = get_plotlyjs()
    match = re.fullmatch(_UMD_WRAPPER, source, re.DOTALL)
    return "".join(match.groups()) if match else source
