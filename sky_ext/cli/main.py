"""The `sky-ext` command: finds the verb, and turns errors into messages and exit codes."""

from __future__ import annotations

import gc
import importlib
import logging
import sys
from contextlib import suppress
from typing import NoReturn

import click

import sky_ext
from sky_ext import home
from sky_ext.cli import flag_rules, from_skypilot, process, terminal
from sky_ext.cli.debug_log import DebugLog
from sky_ext.cli.outcome import INTERRUPTED
from sky_ext.errors import Cancelled, SkyExtError, UsageError

# Verb -> module and summary. Only the verb that runs is imported, and none for `--help`.
VERBS = {
    "launch": ("launch", "Rent machines if needed, and run a task on them."),
    "status": ("status", "Show clusters and what they cost."),
    "down": ("lifecycle", "Delete clusters, which ends their bill."),
    "stop": ("lifecycle", "Stop clusters and keep their disks."),
    "start": ("lifecycle", "Start stopped clusters."),
    "autostop": ("lifecycle", "Set idle, cost and time limits."),
    "exec": ("launch", "Run a task on an existing cluster."),
    "queue": ("queue", "List a cluster's jobs."),
    "logs": ("queue", "Show a job's output."),
    "cancel": ("queue", "Cancel jobs."),
    "jobs": ("jobs", "Run jobs, sweeps and pools that outlive their machines."),
    "download": ("access", "Copy files from a cluster."),
    "ssh": ("access", "Log in to a node."),
    "export": ("share", "Write a file with which another computer can use a cluster."),
    "import": ("share", "Use a cluster that another computer exported."),
    "serve": ("serve", "Keep a server's replicas up, behind one private address."),
    "gateway": ("gateway", "Rent a public front door for services."),
    "controller": ("controller", "Rent a controller, so that jobs recover with the laptop closed."),
    "validate": ("validate", "Check task files, offline."),
    "check": ("check", "Check each cloud's credentials."),
    "gpus": ("gpus", "Show GPU prices and stock."),
    "catalog": ("catalog", "Refresh the price snapshots."),
    "cost-report": ("cost_report", "Show estimated spend per cluster."),
    "volumes": ("volumes", "Create, list and delete volumes."),
}
ALIASES = {"show-gpus": "gpus"}


class Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        verb = ALIASES.get(cmd_name, cmd_name)
        if verb in from_skypilot.VERBS and not ctx.resilient_parsing:
            raise UsageError(f"SkyPilot's `{verb}` is not supported.", from_skypilot.VERBS[verb])
        if verb not in VERBS:
            import difflib

            near = difflib.get_close_matches(verb, VERBS, 1)
            if near and not ctx.resilient_parsing:
                ctx.fail(f"No such command {verb!r}. Did you mean {near[0]!r}?")
            return None
        module = importlib.import_module(f"sky_ext.cli.{VERBS[verb][0]}")
        command: click.Command = getattr(
            module, verb.replace("-", "_").replace("import", "import_")
        )
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        verb, command, words = super().resolve_command(ctx, args)
        if verb and command and not ctx.resilient_parsing:
            flag_rules.review(ALIASES.get(verb, verb), command, words)
        return verb, command, words

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            flag = error.option_name
            if advice := from_skypilot.advice(ctx.invoked_subcommand, flag):
                raise UsageError(f"SkyPilot's {flag} is not supported.", advice) from error
            raise

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(verb, summary) for verb, (_, summary) in VERBS.items()])


@click.group(cls=Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(sky_ext.__version__, prog_name="sky-ext", message="%(prog)s %(version)s")
def cli() -> None:
    """Rent the cheapest GPUs that fit, run a task on them, and end the bill.

    \b
    Example:
      sky-ext launch cluster.yaml
      sky-ext status --refresh
      sky-ext down mycluster
    """


def main() -> NoReturn:
    verb = next((word for word in sys.argv[1:2] if word in VERBS), "main")
    # Imports allocate much and free nothing, so collecting during them only costs time. A launch
    # imports the most, since it needs a cloud's SDK.
    gc.set_threshold(400_000 if verb == "launch" else 100_000)
    process.guard_streams()
    process.catch_signals(outlive_terminal=verb in ("down", "stop"))
    code = _run(DebugLog(verb))
    if verb != "main":
        _look_after_jobs()
    gc.freeze()  # spares the interpreter a last pass over every imported object
    sys.exit(code)


def _look_after_jobs() -> None:
    """Any command revives the controller, and says where results are waiting."""
    sky_ext.revive_controller()
    with suppress(SkyExtError, OSError):
        for text in sky_ext.controller_status().warnings if home.path().exists() else ():
            terminal.warn(text)


def _run(log: DebugLog) -> int:
    try:
        return int(cli.main(prog_name="sky-ext", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        process.ignore_signals()
        terminal.say("Interrupted.")
        return INTERRUPTED
    except (UsageError, Cancelled, process.OutputError) as error:
        terminal.error(error)
        return error.exit_code
    except BrokenPipeError:
        return 1
    except Exception as error:
        logging.getLogger(__name__).exception("The command failed.")
        bug = SkyExtError(
            f"Unexpected {type(error).__name__}: {error}",
            "This is a bug. `sky-ext status --refresh` shows what is running.",
        )
        problem = error if isinstance(error, SkyExtError) else bug
        terminal.error(problem)
        if log.path:
            terminal.say(f"Debug log: {log.path}", dim=True)
        return problem.exit_code
