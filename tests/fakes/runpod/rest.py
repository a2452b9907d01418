"""The routes of REST v2."""

import base64
import json

from tests.fakes.runpod import bodies, market
from tests.fakes.runpod.hosts import find
from tests.fakes.runpod.model import Registry, Template, Volume, now, problem
from tests.fakes.web import HttpError, Response


class Rest:
    """Each handler takes the caller's account, the request and the path's id."""

    def __init__(self, cloud):
        self.cloud = cloud
        self.hosts = cloud.hosts

    def routes(self):
        return [
            ("GET", "/pods", self.list_pods, None),
            ("POST", "/pods", self.create_pod, "create"),
            ("GET", "/pods/{id}", self.get_pod, None),
            ("DELETE", "/pods/{id}", self.delete_pod, None),
            ("POST", "/pods/{id}/action", self.act, _action_kind),
            ("GET", "/pods/{id}/logs", self.logs, None),
            ("GET", "/clusters", self._lister("clusters", "clusters"), None),
            ("POST", "/clusters", self.create_cluster, "create"),
            ("DELETE", "/clusters/{id}", self.delete_cluster, None),
            ("GET", "/templates", self._lister("templates", "templates"), None),
            ("POST", "/templates", self.create_template, None),
            ("DELETE", "/templates/{id}", self.delete_template, "other"),
            ("GET", "/registries", self._lister("registries", "registries"), None),
            ("POST", "/registries", self.create_registry, None),
            ("DELETE", "/registries/{id}", self.delete_registry, "other"),
            ("GET", "/network-volumes", self._lister("volumes", "networkVolumes"), None),
            ("POST", "/network-volumes", self.create_volume, None),
            ("DELETE", "/network-volumes/{id}", self.delete_volume, "other"),
            ("GET", "/catalog/gpus", self.list_gpus, None),
            ("GET", "/catalog/cpus", self.list_cpus, None),
        ]

    def list_pods(self, account, request):
        members = request.query.get("includeClusterPods") == "true"
        pods = [pod for pod in account.pods.values() if members or not pod.cluster]
        return self._page(request, "pods", [pod.view(listed=True) for pod in pods])

    def create_pod(self, account, request):
        return Response(
            201, self.hosts.create_pod(account, bodies.read(request, bodies.POD)).view()
        )

    def get_pod(self, account, request, id):
        return find(account.pods, id, "pod").view()

    def delete_pod(self, account, request, id):
        self.hosts.act(find(account.pods, id, "pod"), "terminate")
        return Response(204)

    def act(self, account, request, id):
        pod, action = find(account.pods, id, "pod"), bodies.read(request, bodies.ACTION)["action"]
        self.hosts.act(pod, action)
        return Response(204) if action == "terminate" else pod.view()

    def logs(self, account, request, id):
        pod = find(account.pods, id, "pod")
        sources = {"system": pod.system_log, "container": pod.machine.console().splitlines()}
        events = [
            json.dumps({"source": source, "line": line, "ts": now()})
            for source, lines in sources.items()
            if request.query.get("source") in (None, source)
            for line in lines
        ]
        tail = events[-int(request.query.get("tail", 100)) :]
        stream = "".join(f"id: {now()}\ndata: {event}\n\n" for event in tail).encode()
        headers = {"Content-Type": "text/event-stream"}
        if not self.cloud.boot_delay:
            return Response(200, stream, headers)
        # The stream stays open: one chunk, and never the empty one that would end it.
        chunk = b"%x\r\n%s\r\n" % (len(stream), stream) if stream else b""
        return Response(200, chunk, headers | {"Transfer-Encoding": "chunked"})

    def create_cluster(self, account, request):
        cluster = self.hosts.create_cluster(account, bodies.read(request, bodies.CLUSTER))
        return Response(201, cluster.view())

    def delete_cluster(self, account, request, id):
        for pod in list(find(account.clusters, id, "cluster").pods):
            self.hosts.retire(pod)
        del account.clusters[id]
        return Response(204)

    def create_template(self, account, request):
        body = bodies.read(request, bodies.TEMPLATE)
        return _created(account.templates, Template(body["name"], body))

    def delete_template(self, account, request, id):
        find(account.templates, id, "template")
        if any(pod.body.get("templateId") == id for pod in account.pods.values()):
            raise problem(400, "Template is in use by a pod")
        del account.templates[id]
        return Response(204)

    def create_registry(self, account, request):
        body = bodies.read(request, bodies.REGISTRY)
        login = (body["username"], body["password"])
        return _created(account.registries, Registry(body["name"], login))

    def delete_registry(self, account, request, id):
        if id not in account.registries:
            raise problem(400, "Registry auth not found")
        if any(pod.body.get("registry") == id for pod in account.pods.values()):
            raise problem(400, "Registry credential is in use by a pod")
        del account.registries[id]
        return Response(204)

    def create_volume(self, account, request):
        body = bodies.read(request, bodies.VOLUME)
        if body["dataCenter"] not in market.DATA_CENTERS:  # lower case too
            raise problem(400, f"Data center {body['dataCenter']} does not support network volumes")
        volume = Volume(body["name"], body["dataCenter"], self.cloud.new_disk(body["size"]))
        return _created(account.volumes, volume)

    def delete_volume(self, account, request, id):
        """RunPod documents no refusal for a volume in use, so the fake makes none."""
        find(account.volumes, id, "network volume")
        del account.volumes[id]
        return Response(204)

    def list_gpus(self, account, request):
        return {"gpus": market.list_gpus(self.cloud.gpus, request.query)}

    def list_cpus(self, account, request):
        return {"cpus": market.list_cpus(request.query)}

    def _lister(self, table, key):
        def list_all(account, request):
            views = [item.view() for item in getattr(account, table).values()]
            return self._page(request, key, views)

        return list_all

    def _page(self, request, key, views):
        """Newest first. Unknown parameters, a `name` filter among them, are ignored."""
        views = views[::-1]
        if self.cloud.page_size is None:
            return {key: views}
        size = min(int(request.query.get("limit", 1000)), self.cloud.page_size)
        start = int(base64.b64decode(request.query.get("cursor", "MA==")))
        more = start + size < len(views)
        cursor = base64.b64encode(b"%d" % (start + size)).decode() if more else None
        paging = {"nextCursor": cursor, "hasNextPage": more}
        return {key: views[start : start + size], "pagination": paging}


def _created(table, item):
    table[item.id] = item
    return Response(201, item.view())


def _action_kind(request):
    try:
        return {"stop": "stop", "start": "start", "terminate": "delete"}[request.json["action"]]
    except (HttpError, KeyError, TypeError):
        return "other"
