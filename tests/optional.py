"""A pytest plugin: what fails for want of an optional package is skipped, and the package named."""

from importlib.util import find_spec

import pytest

# By package, the extra of which `require_extra` speaks
OPTIONAL = {
    **dict.fromkeys(("pooch", "bs4", "openpyxl", "tifffile", "imagecodecs")),
    "umap": "plot",
    "matplotlib": "plot",
    "gpytorch": "gpytorch",
    "tensorboard": "tensorboard",
    "transformers": "pretrained",
    **dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), "onnx"),
}


def _excused(report):
    if not report.failed:
        return report
    errors = "\n".join(line for line in report.longreprtext.splitlines() if line.startswith("E "))
    for package, extra in OPTIONAL.items():
        signs = f"No module named '{package}'", f"needs the {extra} extra"
        if any(sign in errors for sign in signs) and not find_spec(package):
            report.outcome, report.longrepr = "skipped", (report.fspath, 1, f"needs {package}")
            break
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _excused((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _excused((yield))
