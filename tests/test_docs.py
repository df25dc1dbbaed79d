import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page, printed",
    [
        ("README.md", "Guten Morgen"),
        ("docs/usage.md", "Guten Morgen"),
        ("docs/core.md", ""),
        ("docs/drafts.md", ""),
    ],
)
def test_the_examples_run(page, printed, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec(example.replace("t5-large", "t5-small"), {"__name__": __name__})
    assert printed in capsys.readouterr().out
