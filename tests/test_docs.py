"""The documented Python examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_gives_finite_tensors(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(EXAMPLES[name], names)
    values = [*names.values(), *names.get("prediction", ())]
    tensors = [value for value in values if hasattr(value, "requires_grad")]
    assert tensors
    assert all(tensor.isfinite().all() for tensor in tensors)
