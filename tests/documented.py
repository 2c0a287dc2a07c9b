"""Running the examples in docs/ as they stand."""

import contextlib
import io
import re
from pathlib import Path


def example(page, heading):
    """The first block of Python under a heading, and the block of text after it, which is what it prints."""
    section = (Path(__file__).parents[1] / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", section, re.DOTALL).groups()


def printed_by(code):
    """What the code prints in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, {"__name__": "__main__"})
    return output.getvalue()
