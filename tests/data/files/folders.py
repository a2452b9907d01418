import os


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
    """What each file and link holds, by name."""
    found = (path for path in root.rglob("*") if path.is_symlink() or path.is_file())
    return {str(path.relative_to(root)): content(path) for path in found}
