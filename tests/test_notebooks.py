"""The notebooks run, and are stored with their outputs."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from tqdm import tqdm

import jaxllm
from jaxllm.engine import calls

ROOT = Path(__file__).parents[1]
EXPECTED = {  # What each notebook's outputs must say.
    "1-quick-start": r"Paris.*Tokyo",
    "2-functional-core": r"'four thousand seventeen',\s+'twelve'.*'four thousand seventeen',\s+'twelve'",
    "3-sharding": r"holds \(16, 64\).*holds \(32, 64\).*four thousand seventeen",
    "4-reinforcement-learning": r"from 0\.[0-4]\d to (0\.9|1\.0).*four one seven",
}
each_notebook = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


def check(path, notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    text = "".join("".join(output.get("text") or output["data"]["text/plain"]) for output in outputs)
    assert re.search(EXPECTED[path.stem], text, re.S), text
    assert any("image/png" in output.get("data", {}) for output in outputs)
    return outputs, text


@each_notebook
def test_stored_outputs(path):
    outputs, text = check(path, json.loads(path.read_text(encoding="utf-8")))
    assert all(output.get("name") != "stderr" for output in outputs)
    assert not re.search(r"(?<![\w.])/\w+/", text)  # No absolute path.


@pytest.mark.slow
@each_notebook
def test_it_runs(path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    check(path, nbclient.execute(nbformat.read(path, as_version=4), cwd=str(path.parent)))


def test_a_long_batch_shows_a_progress_bar(tiny, monkeypatch, capsys):
    monkeypatch.setattr(calls, "tqdm", lambda items, **options: tqdm(items, **options | {"delay": 0}))
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    jaxllm.generate(tiny, [[5], [6], [7]], max_new_tokens=1)
    assert "0/3" in capsys.readouterr().err
