"""Runs on a pod as `halt.py stop|down REASON`, with the key that RunPod scopes to that pod.

Python 3.8 and the standard library only. It reads nothing first: the key may not be allowed to.
"""

import json
import os
import sys
import urllib.request


def halt(action: str) -> None:
    url = f"{os.environ['SKY_EXT_API']}/v2/pods/{os.environ['SKY_EXT_POD']}"
    headers = {
        "Authorization": f"Bearer {os.environ['RUNPOD_API_KEY']}",
        "Content-Type": "application/json",
        "User-Agent": "sky-ext",
    }
    if action == "down":
        request = urllib.request.Request(url, headers=headers, method="DELETE")
    else:
        body = json.dumps({"action": "stop"}).encode()
        request = urllib.request.Request(url + "/action", body, headers)
    try:
        urllib.request.urlopen(request, timeout=30).close()
    except OSError as error:
        sys.exit(f"RunPod did not accept the {action}: {error}")


if __name__ == "__main__":
    halt(sys.argv[1])
