"""The rules that keep the launcher generic and the commands quick."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "sky_ext"
LAYERS = ["cli", "cluster", "planner", "provision", "task", "remote", "state", "agent"]
SLOW = {"paramiko", "requests", "yaml", "jinja2", "pydantic", "azure", "vastai", "nebius", "runpod"}


def imports(folder):
    for file in (SOURCE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_run_down(layer):
    above = tuple(f"sky_ext.{name}." for name in LAYERS[: LAYERS.index(layer)])

    assert [name for name in imports(layer) if f"{name}.".startswith(above)] == []


def test_the_agent_needs_only_the_standard_library():
    assert {name.partition(".")[0] for name in imports("agent")} <= sys.stdlib_module_names


@pytest.mark.parametrize("layer", ["cluster", "remote", "state", "agent"])
def test_the_launcher_names_no_cloud(layer):
    about_stores = {"buckets.py", "stores.py", "rclone.py"}  # a bucket's store is no provisioner
    files = [file for file in (SOURCE / layer).glob("*.py") if file.name not in about_stores]

    naming = [
        file.name for file in files if re.search(r"(?i)runpod|vast|azure|nebius", file.read_text())
    ]

    assert naming == []


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [(["--help"], set()), (["status"], set()), (["exec", "none", "true"], {"paramiko"})],
)
def test_quick_commands_import_no_slow_library(tmp_path, arguments, allowed):
    command = [sys.executable, "-X", "importtime", "-m", "sky_ext", *arguments]

    log = subprocess.run(command, env={"HOME": tmp_path}, capture_output=True, text=True).stderr

    loaded = set(re.findall(r"\| +(\w+)$", log, re.MULTILINE))
    assert "click" in loaded
    assert loaded & SLOW <= allowed
