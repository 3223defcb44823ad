"""The run report, report.html: one self-contained file that shows a run, or several side by side."""

from verl_like.tracking.report.page import write_report

__all__ = ["write_report"]
