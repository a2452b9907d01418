"""What the fake RunPod sells. Ids and sizes are RunPod's; prices and stock are test values."""

from dataclasses import dataclass, field

from tests.fakes.runpod.model import problem

NO_CAPACITY = (
    "There are no longer any instances available with the requested specifications. "
    "Please refresh and try again."
)
DATA_CENTERS = ("CA-MTL-1", "EU-RO-1", "EUR-IS-1", "US-KS-2")
# By flavour: GB of memory, GB of disk and dollars an hour, each per vCPU.
CPUS = {"cpu3c": (2, 10, 0.03), "cpu3g": (4, 10, 0.04), "cpu5c": (2, 15, 0.035)}


@dataclass
class GpuType:
    memory: int
    vcpus: int  # per GPU
    ram: int
    max_count: int
    secure: float  # per GPU-hour
    community: float | None = None  # None: not sold there
    cluster: float | None = None  # what a member is billed; no reply quotes it beforehand
    cuda: str | None = "12.8"  # on its newest hosts
    older_cuda: tuple = ()  # on other hosts with stock, oldest first
    # The most GPUs that one pod can get, by data centre. Community hosts are in these countries.
    free: dict = field(default_factory=lambda: {"EU-RO-1": 8, "US-KS-2": 8})
    countries: tuple = ("US", "DE")


def gpu_types():
    return {
        "NVIDIA L4": GpuType(24, 8, 45, 10, 0.59),
        "NVIDIA A40": GpuType(48, 9, 48, 10, 0.64, free={"CA-MTL-1": 2, "EU-RO-1": 8}),
        "NVIDIA L40S": GpuType(48, 12, 62, 8, 0.99, 0.79),
        "NVIDIA GeForce RTX 4090": GpuType(24, 5, 29, 8, 0.74, 0.34),
        "NVIDIA A100 80GB PCIe": GpuType(80, 8, 117, 8, 1.79, 1.19),
        "NVIDIA A100-SXM4-80GB": GpuType(80, 16, 117, 8, 1.79, 1.39, cluster=2.15),
        "NVIDIA H100 PCIe": GpuType(80, 16, 176, 8, 2.89, 1.99),
        "NVIDIA H100 80GB HBM3": GpuType(80, 20, 125, 8, 4.39, 2.69, cluster=4.79),
        "NVIDIA H200": GpuType(141, 12, 188, 8, 5.29, 3.59, cluster=6.35, cuda="13.0"),
        "NVIDIA B200": GpuType(180, 28, 180, 8, 7.99, cluster=9.59, cuda="13.0", free={}),
        "AMD Instinct MI300X OAM": GpuType(192, 24, 283, 8, 2.39, cuda=None),
    }


def list_gpus(types, query):
    with_stock = _wants_stock(query, ("count", "cloud", "minCudaVersion", "countryCodes"))
    views = [
        _gpu_view(gpu_id, gpu) | (_gpu_stock(gpu, query) if with_stock else {})
        for gpu_id, gpu in types.items()
    ]
    # A type that those countries lack drops out.
    return [view for view in views if "countryCodes" not in query or view["availability"] != "NONE"]


def list_cpus(query):
    stock = _levels({"EU-RO-1": "HIGH"}) if _wants_stock(query, ("vcpuCount",)) else {}
    return [
        {
            "id": flavour,
            "name": flavour,
            "group": flavour[:4].upper(),
            "vcpu": {"min": 2, "max": 32},
            "ramGbPerVcpu": ram,
            "price": {"securePerVcpu": price, "serverlessPerVcpu": price * 2},
            **stock,
        }
        for flavour, (ram, _, price) in CPUS.items()
    ]


def place_gpus(types, wish, cloud, data_centers):
    """The data centre and the hourly cost of a pod. `cloud` may also be CLUSTER."""
    gpu = types.get(wish["id"])
    if gpu is None:
        raise problem(400, f"Unknown GPU type: {wish['id']}")
    if wish.get("allowedCudaVersions") and "minCudaVersion" in wish:
        raise problem(400, "allowedCudaVersions and minCudaVersion exclude each other")
    price = getattr(gpu, cloud.lower())
    fits = (
        "count" in wish  # leaving it out has drawn a false "no capacity"
        and _hosts(gpu, wish)
        and wish.get("minVcpuCountPerGpu", 0) <= gpu.vcpus
        and wish.get("minRamPerGpu", 0) <= gpu.ram
    )
    places = [name for name, free in gpu.free.items() if fits and free >= wish["count"]]
    places = [name for name in places if not data_centers or name in data_centers]
    if not price or not places:
        raise problem(400, NO_CAPACITY)
    return None if cloud == "COMMUNITY" else places[0], round(price * wish["count"], 4)


def driver(gpu, wish):
    """A pod gets the oldest host that its create allows."""
    return _hosts(gpu, wish)[0]


def place_cpus(body):
    flavour, count = body["cpu"]["id"], body["cpu"]["vcpuCount"]
    if flavour not in CPUS or count & (count - 1) or not 2 <= count <= 32:
        raise problem(400, "vcpuCount must be a power of two within the flavor's range")
    _, disk, price = CPUS[flavour]
    if "persistent" in body.get("mounts", {}) or body.get("cloud") == "COMMUNITY":
        raise problem(400, "CPU pods are Secure Cloud only and take no persistent mount")
    if body.get("disk", 20) > disk * count:
        raise problem(400, f"Container disk must be at most {disk * count} GB")
    if "EU-RO-1" not in (body.get("dataCenterIds") or ["EU-RO-1"]):
        raise problem(400, NO_CAPACITY)
    return "EU-RO-1", round(price * count, 4)


def _wants_stock(query, filters):
    if ("include" in query) != ("product" in query):
        raise problem(400, "product is required with include=AVAILABILITY, and valid only with it")
    if "include" not in query and any(name in query for name in filters):
        raise problem(400, "availability filters are valid only with include=AVAILABILITY")
    return "include" in query


def _gpu_view(gpu_id, gpu):
    return {
        "id": gpu_id,
        "name": gpu_id.split(" ", 1)[1],
        "manufacturer": gpu_id.split()[0],
        "pool": None,
        "memory": gpu.memory,
        "secure": True,
        "community": gpu.community is not None,
        # A tier that is not sold has a price all the same.
        "price": {"secure": gpu.secure, "community": gpu.community or 0.11},
        "maxCount": {"secure": gpu.max_count, "community": gpu.max_count if gpu.community else 0},
    }


def _gpu_stock(gpu, query):
    count = int(query.get("count", 1))
    community = query.get("cloud") == "COMMUNITY"
    sold = gpu.cluster if query["product"] == "CLUSTER" else gpu.community or not community
    sold = sold and _hosts(gpu, query)
    if community and "countryCodes" in query:
        sold = sold and set(query["countryCodes"].split(",")) & set(gpu.countries)
    levels = {name: "HIGH" if free >= count else "NONE" for name, free in gpu.free.items()}
    if not sold or "HIGH" not in levels.values():
        return {"availability": "NONE"}
    stock = {"availability": "LOW"} if community else _levels(levels)
    stock |= {"minVcpuCount": gpu.vcpus * count, "minRam": gpu.ram * count}
    if gpu.cuda:
        versions = {"13.1": False, **dict.fromkeys((*gpu.older_cuda, gpu.cuda), True)}
        stock["cudaVersions"] = [{"version": v, "available": free} for v, free in versions.items()]
    return stock


def _levels(levels):
    entries = [{"id": name, "name": name, "availability": level} for name, level in levels.items()]
    return {"availability": "HIGH", "dataCenters": entries}


def _hosts(gpu, wish):
    """The CUDA versions of the hosts that pass the wish's filters."""

    def numbers(version):
        return [int(part) for part in (version or "0").split(".")]

    return [
        version
        for version in (*gpu.older_cuda, gpu.cuda)
        if numbers(version) >= numbers(wish.get("minCudaVersion"))
        and version in (wish.get("allowedCudaVersions") or [version])
    ]
