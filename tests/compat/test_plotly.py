"""The plotly.js bundle is where we read it, and has the wrapper that we strip."""

from importlib.metadata import distribution

from plotly.offline import get_plotlyjs

from verl_like.compat import plotly


def test_the_bundle_is_found_and_loses_its_wrapper():
    assert distribution("plotly").locate_file(plotly._BUNDLE).is_file()
    assert 0 < len(get_plotlyjs()) - len(plotly.read_plotly_js()) < 1000


def test_a_bundle_that_has_moved_is_read_through_the_public_api(monkeypatch):
    expected = plotly.read_plotly_js()
    monkeypatch.setattr(plotly, "_BUNDLE", "plotly/moved.js")
    assert plotly.read_plotly_js() == expected
