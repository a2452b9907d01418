"""Your free machines, as offers."""

from sky_ext.errors import OfferUnavailable, Unsupported
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext_ssh.account import Settings, survey
from sky_ext_ssh.api import Report


def list_offers(request: OfferRequest, settings: Settings) -> list[Offer]:
    """Offer the free machines, in the order of the list."""
    size = request.num_nodes
    if 0 < len(settings.hosts) < size:
        raise Unsupported(f"The task needs {size} machines; ssh.hosts lists {len(settings.hosts)}.")
    reports, failures = survey(settings)
    free = [report for report in reports if not report.cluster]
    skipped = [failure.message for failure in failures]
    if len(free) < size:
        busy = [report.use for report in reports if report.cluster]
        counts = f"The task needs {size} of your machines, and can have {len(free)}."
        raise OfferUnavailable(" ".join([counts, *busy, *skipped]))
    starts = range(0, len(free) - size + 1, size)
    return [_offer(free[start : start + size], skipped) for start in starts]


def _offer(group: list[Report], skipped: list[str]) -> Offer:
    hosts = [report.id for report in group]
    note = f"The task runs on {', '.join(hosts)}, as your user there. It is not sandboxed."
    return Offer(
        cloud="ssh",
        instance_type="your-machine",
        region="",
        price=0.0,
        cpus=min(report.cpus for report in group),
        memory_gb=min(report.memory_gb for report in group),
        disk_gb=min(report.disk_gb for report in group),
        host="+".join(hosts),
        notes=(note, *skipped),
        details={"hosts": hosts},
    )
