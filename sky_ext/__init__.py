"""Rent GPUs, run a task on them, end the bill. docs/python.md describes this API.

Each name is imported at its first use, so that a command loads only what it needs.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sky_ext.cluster.access import download as download
    from sky_ext.cluster.autostop import autostop as autostop
    from sky_ext.cluster.executing import Result as Result
    from sky_ext.cluster.executing import exec as exec
    from sky_ext.cluster.jobs import Job as Job
    from sky_ext.cluster.jobs import cancel as cancel
    from sky_ext.cluster.jobs import job as job
    from sky_ext.cluster.jobs import logs as logs
    from sky_ext.cluster.jobs import queue as queue
    from sky_ext.cluster.launching import launch as launch
    from sky_ext.cluster.launching import plan as plan
    from sky_ext.cluster.launching import start as start
    from sky_ext.cluster.overview import Cluster as Cluster
    from sky_ext.cluster.overview import cost_report as cost_report
    from sky_ext.cluster.overview import status as status
    from sky_ext.cluster.teardown import down as down
    from sky_ext.cluster.teardown import stop as stop
    from sky_ext.errors import SkyExtError as SkyExtError
    from sky_ext.gpus import Gpu as Gpu
    from sky_ext.offers import Offer as Offer
    from sky_ext.planner.accounts import Checked as Checked
    from sky_ext.planner.clouds import check as check
    from sky_ext.planner.clouds import gpu_models as gpu_models
    from sky_ext.planner.clouds import list_gpus as list_gpus
    from sky_ext.planner.clouds import refresh_catalog as refresh_catalog
    from sky_ext.planner.model import Choice as Choice
    from sky_ext.planner.model import Plan as Plan
    from sky_ext.planner.model import RuledOut as RuledOut
    from sky_ext.planner.validate import validate as validate
    from sky_ext.state.records import Status as Status
    from sky_ext.task.model import Limits as Limits
    from sky_ext.task.model import Task as Task

__version__ = "0.1.0"

_MODULES = {
    "cluster.access": ("download",),
    "cluster.autostop": ("autostop",),
    "cluster.executing": ("Result", "exec"),
    "cluster.jobs": ("Job", "cancel", "job", "logs", "queue"),
    "cluster.launching": ("launch", "plan", "start"),
    "cluster.overview": ("Cluster", "cost_report", "status"),
    "cluster.teardown": ("down", "stop"),
    "errors": ("SkyExtError",),
    "gpus": ("Gpu",),
    "offers": ("Offer",),
    "planner.accounts": ("Checked",),
    "planner.clouds": ("check", "gpu_models", "list_gpus", "refresh_catalog"),
    "planner.model": ("Choice", "Plan", "RuledOut"),
    "planner.validate": ("validate",),
    "state.records": ("Status",),
    "task.model": ("Limits", "Task"),
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        for module, exported in _MODULES.items():
            if name in exported:
                return getattr(importlib.import_module(f"sky_ext.{module}"), name)
        raise AttributeError(f"module 'sky_ext' has no attribute {name!r}")
