import doctest
import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_importing_needs_no_framework_and_changes_no_setting():
    run = python(
        "import sys, jax; before = dict(jax.config.values); import jops.compat;"
        "assert before == dict(jax.config.values);"
        "assert not {'flax', 'torch', 'onnx', 'tvm', 'paddle', 'mxnet', 'llvmlite'}"
        " & set(sys.modules)"
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("module", ["nnx", "linen"])
def test_a_missing_extra_is_named(module):
    run = python(f"import sys; sys.modules['flax'] = None; import jops.{module}")
    assert 'pip install ".[flax]"' in run.stderr


def test_only_public_jax_is_used():
    assert not [path for path in ROOT.glob("jops/**/*.py") if "jax._src" in path.read_text()]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```py" in p.read_text()], ids=lambda p: p.name
)
def test_code_in_the_docs(page):
    names = {}
    for language, code in re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(), re.S):
        for module in re.findall(r"from flax import (nnx|linen)", code):
            pytest.importorskip(f"flax.{module}")
        if language == "python":
            exec(code, names)
            continue
        runner = doctest.DocTestRunner(
            optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
        )
        test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
        assert runner.run(test, clear_globs=False).failed == 0
        names = test.globs
