"""`check`: which clouds can be used, and how to mend the others."""

from __future__ import annotations

from typing import Any

import click

import sky_ext
from sky_ext import Checked
from sky_ext.cli import terminal
from sky_ext.cli.progress import Progress
from sky_ext.errors import CredentialsMissing


@click.command()
@click.argument("clouds", nargs=-1)
@click.option("-v", "--verbose", is_flag=True, help="Also show account ids.")
@terminal.output_option
def check(clouds: tuple[str, ...], verbose: bool, output: str) -> None:
    """Check each cloud's credentials with a read-only call.

    Fails if a cloud that you name is not ready or, with no names, if there is none to rent from.

    \b
    Example:
      sky-ext check
      sky-ext check runpod vast -o json
    """
    results = sky_ext.check(clouds, report=Progress())
    if output == "json":
        terminal.print_json([_as_json(each) for each in results])
    else:
        for each in results:
            _show(each, verbose)
    if clouds and any(each.problem for each in results):
        raise click.exceptions.Exit(1)
    if not clouds and not any(each.account and not each.own for each in results):
        terminal.say(
            "No cloud is ready to rent from. `sky-ext gpus` and `sky-ext launch --infra local` "
            "need no account."
        )
        raise click.exceptions.Exit(1)


def _show(checked: Checked, verbose: bool) -> None:
    account, problem = checked.account, checked.problem
    colour = "green" if account else None if isinstance(problem, CredentialsMissing) else "red"
    terminal.result(f"{checked.cloud}: {checked.status}", fg=colour, bold=True)
    lines = [problem.message, problem.hint] if problem else []
    if account:
        lines = [
            f"Credentials: {account.source}" if account.source else "",
            f"Account: {account.id}" if verbose else "",
            "" if account.balance is None else f"Balance: {_signed(account.balance)}",
            "Used only when named, as with --infra." if checked.own else "",
            *account.notes,
        ]
    for line in filter(None, "\n".join(lines).split("\n")):
        terminal.result(f"  {line}")


def _signed(dollars: float) -> str:
    return "-" * (dollars < 0) + terminal.money(abs(dollars))


def _as_json(checked: Checked) -> dict[str, Any]:
    account, problem = checked.account, checked.problem
    return {
        "cloud": checked.cloud,
        "ready": account is not None,
        "status": checked.status,
        "account": account and account.id,
        "source": account and account.source,
        "balance": account and account.balance,
        "notes": list(account.notes) if account else [],
        "problem": problem and problem.message,
        "hint": problem and problem.hint,
    }
