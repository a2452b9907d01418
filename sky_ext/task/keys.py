"""The top-level keys of a task file, and the JSON Schema of the whole."""

from __future__ import annotations

from sky_ext.task import managed, mounts, race, resources, results, service, values, variables
from sky_ext.task.forms import Key, Schema, Section, Settings, ignored, refused
from sky_ext.task.limits import NO_HOOKS

# Where `$VAR` is replaced.
FILLED = ("workdir", "file_mounts", "volumes", "results", "notify", "service")
_NO_ESTIMATES = "Data transfer is not part of the price."
_NO_KWARGS = "Use image_id, disk_size, ports, envs and setup in its place."
_CONFIG = Section(
    {
        "hooks": refused(NO_HOOKS),
        "vast": Key(Settings({"create_instance_kwargs": refused(_NO_KWARGS)}), "Vast's settings."),
        "docker": ignored("Containers start with all GPUs and with no further options."),
        "nvidia_gpus": ignored("The GPUs' settings, such as ECC, stay as the cloud set them."),
    },
    others=Settings(),
)

KEYS = {
    "name": Key(values.WORD, "The job's name, and the cluster's unless -c gives one."),
    "resources": Key(resources.FORM, "What each node needs."),
    "num_nodes": Key(values.NODES, "The number of nodes, with the head."),
    **race.KEYS,
    "workdir": Key(mounts.WORKDIR, "A local folder, or {url, ref}. It lands in ~/sky_workdir."),
    "setup": Key(values.TEXT, "A bash script that prepares each node."),
    "run": Key(values.TEXT, "A bash script that runs on each node."),
    "envs": Key(variables.ENVS, "Variables for setup and run. A null needs --env."),
    "secrets": Key(variables.SECRETS, "Variables that are never stored. A null needs --secret."),
    "managed_secrets": Key(variables.MANAGED_SECRETS, "Names of secrets; each needs --secret."),
    "file_mounts": Key(mounts.FILE_MOUNTS, "By path on the node: a local path or a bucket."),
    "volumes": Key(mounts.VOLUMES, "By path on the node: a volume's name."),
    "results": Key(results.RESULTS, "By path on the head: the folder or bucket to bring it to."),
    "notify": Key(results.NOTIFY, "A webhook that is told when the job ends or a limit fires."),
    "service": Key(service.FORM, "For `serve up`: the probe, the replicas and access."),
    "config": Key(_CONFIG, "A section per cloud, over the one in config.yaml."),
    "pool": Key(managed.POOL, "For `jobs pool apply`: how many workers."),
    "event_callback": refused("Use `notify`, which posts to a webhook when the job ends."),
    "api_server_access": ignored("There is no API server."),
    "inputs": ignored(_NO_ESTIMATES),
    "outputs": ignored(_NO_ESTIMATES),
    "file_mounts_mapping": refused("Use `file_mounts`."),
    "volume_mounts": refused("Use `volumes`."),
    "_metadata": ignored(resources.INTERNAL),
}

FORM = Section(
    KEYS,
    misplaced={
        **dict.fromkeys(resources.FORM.keys, "It belongs under `resources`: indent it there."),
        **dict.fromkeys(("command", "commands", "script"), "Did you mean 'run'?"),
        "environment": "Did you mean 'envs'?",
        "hooks": NO_HOOKS,
    },
)


def json_schema() -> Schema:
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "title": "A sky-ext task", **FORM.schema()}
