"""The pytest plugin of `nox -s gpu`. It selects the tests that need GPUs, and fails on a skip."""

import math
import os

import pytest


def pytest_collection_modifyitems(config, items):
    most = float(os.environ.get("MOST_GPUS") or math.inf)
    chosen, others = [], []
    for item in items:
        needs = max((mark.args[0] for mark in item.iter_markers("gpus")), default=0)
        (chosen if 0 < needs <= most else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = (
            f"{report.longrepr[2]}. A skip is a failure here. On a machine with few GPUs, set "
            "MOST_GPUS to leave out the tests that need more."
        )
    return report
