"""Whatever a script or a program could call in the release is still there."""

import json
import os
import subprocess
import sys

import pytest

DESCRIBE = """
import dataclasses, enum, importlib, inspect, json, click, sky_ext
from sky_ext.cli.main import cli

def command(path, each):
    yield path
    for param in each.params:
        for word in (*param.opts, *param.secondary_opts):
            yield f"{path} {word} {'flag' if getattr(param, 'is_flag', 0) else 'value'}"
    context = click.Context(each)
    for verb in each.list_commands(context) if isinstance(each, click.Group) else ():
        yield from command(f"{path} {verb}", each.get_command(context, verb))

def thing(path, each):
    yield path
    if isinstance(each, enum.EnumMeta):
        yield from (f"{path}.{member.name}={member.value}" for member in each)
    elif inspect.isclass(each):
        yield from (f"{path}.{name}" for name in dir(each) if name[0] != "_")
        yield from (f"{path}.{name}" for name in getattr(each, "__dataclass_fields__", ()))
        ours = (base for base in each.__mro__[1:] if base.__module__.startswith("sky_ext"))
        yield from (f"{path} is a {base.__name__}" for base in ours)
    if inspect.isfunction(each) or dataclasses.is_dataclass(each):
        for place, param in enumerate(inspect.signature(each).parameters.values()):
            yield f"{path}({param.name})"
            if param.kind is not param.KEYWORD_ONLY:
                yield f"{path}({param.name} at {place})"
            if param.default is not param.empty:
                yield f"{path}({param.name} is optional)"

facts = list(command("sky-ext", cli))
for names in sky_ext._MODULES.values():
    for name in names.split() if isinstance(names, str) else names:
        facts += thing(name, getattr(sky_ext, name))
for module in "errors events provision.instances provision.offers".split():
    for name, each in vars(importlib.import_module(f"sky_ext.{module}")).items():
        if name[0] != "_" and getattr(each, "__module__", "").startswith("sky_ext"):
            facts += thing(f"{module}.{name}", each)
print(json.dumps([sky_ext.__file__, facts]))
"""


@pytest.mark.slow
def test_no_verb_flag_function_parameter_or_field_is_gone(released_site, tmp_path):
    def surface(**env):
        command = [sys.executable, "-c", DESCRIBE]
        return json.loads(subprocess.check_output(command, env=os.environ | env, cwd=tmp_path))

    (old_file, old), (new_file, new) = surface(PYTHONPATH=str(released_site)), surface()

    assert old_file != new_file
    assert "launch(task at 0)" in old
    assert sorted(set(old) - set(new)) == []
