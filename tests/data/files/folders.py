import os
import subprocess

from sky_ext.remote import listing


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def content(path):
    return f"-> {os.readlink(path)}" if path.is_symlink() else path.read_text()


def tree(root):
    """What each file and link holds, by name. Jobs' records beside their results are left out."""
    found = (path for path in root.rglob("*") if path.is_symlink() or path.is_file())
    found = (path for path in found if not path.match(".sky-ext/*job-*.json"))
    return {str(path.relative_to(root)): content(path) for path in found}


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    command = ["git", *identity, "-c", "protocol.file.allow=always", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout


def sent(folder):
    """The files and links, without git's own."""
    found = listing.read(folder).files
    return {name for name in found if found[name][0] != "d" and "/.git/" not in f"/{name}/"}


def repository(folder):
    write(folder, {"code.py": folder.name})
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(folder, *step)
    return folder
