"""Real conda for the look-alikes, from conda-forge.

It is fetched once into `.cache/`, as layers for the images that ship it, a channel that has
Python, and an installer that takes Miniforge's flags.
"""

import asyncio
import shutil
import subprocess

from tests.fakes import cache, images

CACHE = cache.FOLDER / "conda"
COMMON = CACHE / "common"  # the layer for every image
SERVED = CACHE / "served"
SHIPPED_PACKAGE = "toolz"  # stands for what an image has installed, such as ROCm's torch
PYTHON = ["python=3.12", "pip"]
BASE = ["conda", *PYTHON]
ENVIRONMENT = [*PYTHON, SHIPPED_PACKAGE]
PREFIXES = {
    "common": {"/srv/miniforge": BASE},
    "vast": {"/opt/miniforge3": BASE, images.VAST_CONDA: ENVIRONMENT},
    "rocm": {"/opt/conda": BASE, images.ROCM_CONDA: ENVIRONMENT},
}
LAYERS = {images.VAST: CACHE / "vast", images.RUNPOD_ROCM: CACHE / "rocm"}
CONDARC = "channels: [file:///srv/channel]\nnotify_outdated_conda: false\n"
INSTALLER = """\
set -e
case $0 in *.sh) ;; *) echo 'Please run using "bash"' >&2; exit 1;; esac
[ "$1 $2" = "-b -p" ] && [ ! -e "$3" ]
cp -R --preserve=mode,timestamps /srv/miniforge "$3"
grep -rlIZ /srv/miniforge "$3"/{bin,condabin,etc} | xargs -0 sed -i "s|/srv/miniforge|$3|g"
"""


def ensure():
    cache.once(CACHE, lambda _: asyncio.run(_build()), PREFIXES, CONDARC, INSTALLER)


async def _build():
    import rattler
    from rattler import index, package_streaming

    downloads = CACHE / "downloads"
    gateway, host = rattler.Gateway(cache_dir=downloads), rattler.VirtualPackage.detect()
    solved = {}
    for packages in (BASE, ENVIRONMENT):
        solved[str(packages)] = await rattler.solve(
            ["conda-forge"], packages, gateway, virtual_packages=host
        )
    for layer, prefixes in PREFIXES.items():
        for prefix, packages in prefixes.items():
            folder = CACHE / layer / prefix[1:]
            await rattler.install(
                solved[str(packages)],
                folder,
                cache_dir=downloads,
                show_progress=False,
                alternative_target_prefix=prefix,
            )
            # A run writes the bytecode that every node would otherwise write again.
            module = "conda" if packages is BASE else "pip"
            subprocess.run([folder / "bin/python", "-Im", module, "-V"], capture_output=True)
    channel = COMMON / "srv/channel"
    for record in solved[str(ENVIRONMENT)]:
        (channel / record.subdir).mkdir(parents=True, exist_ok=True)
        target = channel / record.subdir / record.file_name
        await package_streaming.download_to_path(rattler.Client(), record.url, target)
    await index.index_fs(channel, write_shards=False)
    shutil.rmtree(downloads)
    for file, text in {COMMON / "etc/conda/.condarc": CONDARC, SERVED / "it.sh": INSTALLER}.items():
        file.parent.mkdir(parents=True)
        file.write_text(text)
