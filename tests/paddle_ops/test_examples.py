import re
import runpy

import pytest
from command_line import ROOT

pytest.importorskip("paddle")


def test_convert_model_prints_errors_that_fall_with_the_groupsize(capsys):
    runpy.run_path(str(ROOT / "examples" / "convert_model.py"), run_name="__main__")
    channel, g128, g32 = map(float, re.findall(r"error (\S+)", capsys.readouterr().out))
    assert 0 < g32 < g128 < channel < 0.15


def test_the_examples_of_the_ops_page_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "ops.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
