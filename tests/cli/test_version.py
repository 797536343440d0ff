"""`specjax --version`."""

import subprocess
import sys
from importlib.metadata import version


def test_the_version_is_printed_without_importing_jax(run):
    command = [sys.executable, "-X", "importtime", "-m", "specjax", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == run("-v").out == f"{version('specjax')}\n"
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and "jax" not in imported
