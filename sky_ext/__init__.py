"""Rent GPUs, run a task on them, end the bill. docs/python.md describes this API.

Each name is imported at its first use, so that a command loads only what it needs.
"""

from __future__ import annotations

import importlib
import types
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sky_ext import jobs
    from sky_ext.cluster.access import download, ssh_command, ssh_include_line
    from sky_ext.cluster.autostop import autostop
    from sky_ext.cluster.execute import exec
    from sky_ext.cluster.jobs.model import Result
    from sky_ext.cluster.jobs.queue import cancel, job, logs, queue
    from sky_ext.cluster.launch import launch, plan, start, start_needs
    from sky_ext.cluster.lookup import cluster_name
    from sky_ext.cluster.share import export_cluster, import_cluster
    from sky_ext.cluster.status.gpu_use import gpu_use
    from sky_ext.cluster.status.model import Cluster, NodeStatus
    from sky_ext.cluster.status.spending import Spend
    from sky_ext.cluster.status.watch import ClusterUse, GpuSample, watch
    from sky_ext.cluster.volumes import (
        adopt_volume,
        create_volume,
        delete_volume,
        find_volume,
        volume_users,
    )
    from sky_ext.controller.api import controller_down, controller_up
    from sky_ext.controller.clusters import (
        cost_report,
        down,
        down_effects,
        spending,
        status,
        stop,
        stop_effects,
    )
    from sky_ext.errors import SkyExtError
    from sky_ext.gpus import Gpu
    from sky_ext.offers import Offer, OfferRequest
    from sky_ext.planner.accounts import Checked
    from sky_ext.planner.clouds import check, gpu_models, list_gpus, refresh_catalog
    from sky_ext.planner.model import Choice, Plan, Race, RuledOut
    from sky_ext.planner.prices import Listing
    from sky_ext.planner.validate import validate
    from sky_ext.provision.instances import Account
    from sky_ext.serve.api import (
        gateway_down,
        gateway_status,
        serve_down,
        serve_logs,
        serve_revoke,
        serve_status,
        serve_token,
        serve_token_names,
    )
    from sky_ext.serve.deploy import serve_plan, serve_rollback, serve_up, serve_update
    from sky_ext.serve.gateway_up import gateway_up
    from sky_ext.serve.views import Gateway, Replica, Service, ServicePlan
    from sky_ext.state.controller import Controller, controller_status, revive_controller
    from sky_ext.state.jobs import Job
    from sky_ext.state.records import Status, VolumeRecord
    from sky_ext.state.rented import RentedController
    from sky_ext.state.volumes import list_volumes
    from sky_ext.task.model import Limits, Task

__version__ = "0.2.0"
__all__ = [
    "Account",
    "Checked",
    "Choice",
    "Cluster",
    "ClusterUse",
    "Controller",
    "Gateway",
    "Gpu",
    "GpuSample",
    "Job",
    "Limits",
    "Listing",
    "NodeStatus",
    "Offer",
    "OfferRequest",
    "Plan",
    "Race",
    "RentedController",
    "Replica",
    "Result",
    "RuledOut",
    "Service",
    "ServicePlan",
    "SkyExtError",
    "Spend",
    "Status",
    "Task",
    "VolumeRecord",
    "adopt_volume",
    "autostop",
    "cancel",
    "check",
    "cluster_name",
    "controller_down",
    "controller_status",
    "controller_up",
    "cost_report",
    "create_volume",
    "delete_volume",
    "down",
    "down_effects",
    "download",
    "exec",
    "export_cluster",
    "find_volume",
    "gateway_down",
    "gateway_status",
    "gateway_up",
    "gpu_models",
    "gpu_use",
    "import_cluster",
    "job",
    "jobs",
    "launch",
    "list_gpus",
    "list_volumes",
    "logs",
    "plan",
    "queue",
    "refresh_catalog",
    "revive_controller",
    "serve_down",
    "serve_logs",
    "serve_plan",
    "serve_revoke",
    "serve_rollback",
    "serve_status",
    "serve_token",
    "serve_token_names",
    "serve_up",
    "serve_update",
    "spending",
    "ssh_command",
    "ssh_include_line",
    "start",
    "start_needs",
    "status",
    "stop",
    "stop_effects",
    "validate",
    "volume_users",
    "watch",
]

_MODULES = {
    "cluster.access": "download ssh_command ssh_include_line",
    "cluster.autostop": "autostop",
    "cluster.execute": "exec",
    "cluster.jobs.model": "Result",
    "cluster.jobs.queue": "cancel job logs queue",
    "cluster.launch": "launch plan start start_needs",
    "cluster.lookup": "cluster_name",
    "cluster.share": "export_cluster import_cluster",
    "cluster.status.model": "Cluster NodeStatus",
    "cluster.status.gpu_use": "gpu_use",
    "cluster.status.spending": "Spend",
    "cluster.status.watch": "ClusterUse GpuSample watch",
    "cluster.volumes": ("adopt_volume create_volume delete_volume find_volume volume_users"),
    "controller.api": "controller_down controller_up",
    "controller.clusters": "cost_report down down_effects spending status stop stop_effects",
    "errors": "SkyExtError",
    "gpus": "Gpu",
    "offers": "Offer OfferRequest",
    "planner.accounts": "Checked",
    "planner.clouds": "check gpu_models list_gpus refresh_catalog",
    "planner.model": "Choice Plan Race RuledOut",
    "planner.prices": "Listing",
    "planner.validate": "validate",
    "provision.instances": "Account",
    "serve.api": "gateway_down gateway_status serve_down serve_logs serve_revoke serve_status "
    "serve_token serve_token_names",
    "serve.deploy": "serve_plan serve_rollback serve_up serve_update",
    "serve.gateway_up": "gateway_up",
    "serve.views": "Gateway Replica Service ServicePlan",
    "state.controller": "Controller controller_status revive_controller",
    "state.jobs": "Job",
    "state.records": "Status VolumeRecord",
    "state.rented": "RentedController",
    "state.volumes": "list_volumes",
    "task.model": "Limits Task",
}
_PARTS = ("jobs",)  # modules with an API of their own
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        if name in _PARTS:
            return importlib.import_module(f"sky_ext.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'sky_ext' has no attribute {name!r}")
        found = getattr(importlib.import_module(f"sky_ext.{_HOMES[name]}"), name)
        if isinstance(found, types.FunctionType):
            from sky_ext.signatures import checked

            found = checked(found)
            found.__module__ = __name__  # where pickle finds it
        return globals().setdefault(name, found)
