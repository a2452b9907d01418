"""Whether your machines let you in."""

from sky_ext.provision.instances import Account
from sky_ext_ssh.inventory import survey
from sky_ext_ssh.settings import Settings


def get_account(settings: Settings) -> str:
    """Always the same, since each cluster's record names its own hosts."""
    return "your machines"


def check_credentials(settings: Settings) -> Account:
    reports, failures = survey(settings)
    notes = [report.use for report in reports]
    notes += [f"{failure.message} {failure.hint}" for failure in failures]
    return Account(get_account(settings), "your own ssh logins", notes=tuple(notes))
