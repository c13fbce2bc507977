"""The documented examples run, and the pages' links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.data.test_pictures import write
from tests.tables.test_regressor import fan

pytestmark = pytest.mark.usefixtures("brief_novelty")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return {
        f"{page.name}:{number}": code
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S), 1
        )
    }


def programs():
    """A block that does not import the package goes on from the one before it."""
    joined = {}
    for name, code in blocks("python").items():
        if re.search("(import|from) dcgp_cuda", code):
            joined[first := name] = code
        else:
            joined[first] += code
    return joined


EXAMPLES = programs()
COMMANDS = {name: code for name, code in blocks("sh").items() if re.search("^dcgp", code, re.M)}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_gives_finite_tensors(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = EXAMPLES[name], {}
    if "assert" not in code:  # then it claims nothing that more steps would decide
        code = re.sub(r"\bsteps=\d+", "steps=3", code)
    exec(code, names)
    values = [*names.values(), *names.get("prediction", ())]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    assert tensors
    assert all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_commands_succeed_in_a_short_run(name, dcgp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dcgp_cuda.plots.layers._POINTS", 40)
    for seed, (folder, table) in enumerate([("DATA", "train.csv"), ("OTHER_DATA", "test.csv")]):
        write(tmp_path / folder, seed=seed)
        np.savetxt(table, np.column_stack(fan(seed=seed)), "%g", ",", header="a,b,y", comments="")
    pictures = enumerate(sorted(Path("DATA").rglob("*.png")))
    rows = "".join(f"{path},{20 + i},{i % 2},{i % 3 // 2}\n" for i, path in pictures)
    Path("scans.csv").write_text(f"file,age,fracture,implant\n{rows}")
    np.savez("signals.npz", x=np.random.default_rng(0).random((30, 20)), y=np.arange(30) % 2)
    for line in re.findall("^dcgp (.*)", COMMANDS[name], re.M):
        words = shlex.split(re.sub(r"--minutes \d+", "", line), comments=True)
        output = dcgp(*words, *["--steps", 3] * (words[0] in ("train", "regress")))
        assert output or Path(words[words.index("--out") + 1]).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
