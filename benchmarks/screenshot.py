"""Run the README's first command, and draw its output as docs/generate.svg: python benchmarks/screenshot.py

The picture includes the speedup that the command measures, so run this on an otherwise idle machine.
"""

import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

ROOT = Path(__file__).parent.parent
COMMAND = (
    "specjax generate examples/drafters/smollm2-135m-eagle3"
    ' "Write a Python function that checks whether a number is prime."'
    " -q int8 --temperature 0 --max-tokens 128 --compare"
)


def main() -> None:
    # The text goes to stdout and the figures to stderr. One unbuffered pipe keeps them in order.
    arguments = [sys.executable, "-u", "-m", *shlex.split(COMMAND), "--color"]
    output = subprocess.check_output(arguments, cwd=ROOT, stderr=subprocess.STDOUT, text=True)
    console = Console(record=True, width=100, file=io.StringIO())
    console.print(Text(f"$ {COMMAND}\n", style="bold"))
    console.print(Text.from_ansi(output.rstrip()))
    svg = console.export_svg(title="Accepted drafts are green", theme=MONOKAI)
    # rich's template names its own site in a comment, and loads a font from the web.
    svg = re.sub(r"<!--.*?-->|@font-face \{.*?\}", "", svg, flags=re.DOTALL)
    (ROOT / "docs" / "generate.svg").write_text(svg, "utf-8")


if __name__ == "__main__":
    main()
