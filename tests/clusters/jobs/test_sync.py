"""Files to the nodes and back."""

import os
import subprocess

import pytest

from sky_ext.provision.local import machine


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def workdirs(cli):
    return sorted(cli.state.glob("local/*/*/sky_workdir"))


def sync(cli):
    return cli.run("exec", "work", "--workdir", cli.cwd, "true")


def test_modes_links_and_odd_names_reach_every_node(cli, on_local):
    odd = ["données/模型 1.txt", "-rf", "$(touch x)", "new\nline", os.fsdecode(b"latin\xe9")]
    write(cli.cwd, dict.fromkeys([*odd, "run.sh", "deep/" * 40 + "file"], "text"))
    (cli.cwd / "run.sh").chmod(0o751)
    (cli.cwd / "link").symlink_to("run.sh")
    (cli.cwd / "dangling").symlink_to("/nowhere")
    (cli.cwd / "empty").mkdir()

    on_local(num_nodes=2, workdir=str(cli.cwd))

    assert len(workdirs(cli)) == 2
    for there in workdirs(cli):
        assert subprocess.run(["diff", "-r", "--no-dereference", cli.cwd, there]).returncode == 0
        assert (there / "run.sh").stat().st_mode & 0o777 == 0o751
        assert os.readlink(there / "link") == "run.sh"


def test_only_changes_travel_and_only_our_own_files_are_deleted(cli, on_local):
    names = ["same", "edited", "gone", "lost", "touched", "old/file", "mixed/ours", "kind"]
    write(cli.cwd, dict.fromkeys(names, "1"))
    on_local(workdir=str(cli.cwd), run="echo job | tee made mixed/made touched; rm lost")
    (there,) = workdirs(cli)
    inode = (there / "same").stat().st_ino

    subprocess.run(["rm", "-r", "gone", "touched", "old", "mixed", "kind"], cwd=cli.cwd, check=True)
    write(cli.cwd, {"edited": "2", "kind/inner": "2"})
    sync(cli)

    found = {str(p.relative_to(there)): p.read_text() for p in there.rglob("*") if p.is_file()}
    by_the_job = dict.fromkeys(["made", "mixed/made", "touched"], "job\n")
    assert found == {"same": "1", "lost": "1", "edited": "2", "kind/inner": "2", **by_the_job}
    assert (there / "same").stat().st_ino == inode
    assert not (there / "old").exists()
    assert "Syncing" not in sync(cli).stderr


def test_file_mounts_land_where_they_are_told(cli, on_pod):
    write(cli.cwd, {"data/a": "a", "settings.ini": "s"})
    data, file = str(cli.cwd / "data"), str(cli.cwd / "settings.ini")
    mounts = {"/data/set": data, "~/.app/rc": file, "/etc/app/": file, "relative": data}

    result = on_pod(
        file_mounts=mounts, run="cat /data/set/a ~/.app/rc /etc/app/settings.ini relative/a"
    )

    assert result.stdout == "assa"


def test_a_file_that_cannot_be_written_is_named_and_a_second_try_finishes(cli, runpod, on_pod):
    on_pod()
    pod = runpod.pods[0].machine
    pod.run("mkdir /small")
    (cli.cwd / "a").write_text("a")
    (cli.cwd / "big").write_text("x" * 3_000_000)
    task = {"file_mounts": {"/small": str(cli.cwd)}, "run": "wc -c </small/big"}
    pod.run("mkdir /small/big; touch /small/big/made")

    result = on_pod(**task, check=False)
    assert result.exit_code == 1
    assert "/small/big" in result.stderr

    pod.run("rm -r /small/big")
    assert on_pod(**task).stdout == "3000000\n"
    assert pod.run("ls -A /small").split() == ["a", "big"]


def test_a_git_workdir_is_checked_out_at_its_ref(cli, on_local):
    script = "git init -q . && for v in 1 2; do echo $v >f; git add f; $C -qm $v; git tag v$v; done"
    commit = "git -c user.name=test -c user.email=test@example.invalid commit"
    subprocess.run(
        ["sh", "-c", script], cwd=cli.cwd, env=cli.environment() | {"C": commit}, check=True
    )

    for ref, text in (("v1", "1\n"), ("v2", "2\n")):
        assert (
            on_local(workdir={"url": f"file://{cli.cwd}", "ref": ref}, run="cat f").stdout == text
        )
    missing = on_local(workdir={"url": f"file://{cli.cwd}", "ref": "v3"}, check=False)
    assert missing.exit_code == 1
    assert "v3" in missing.stderr


def test_download_brings_back_files_and_folders_from_any_node(cli, on_local):
    on_local(num_nodes=2, run="mkdir -p out/é; echo $SKYPILOT_NODE_RANK >out/é/r; ln -s é/r out/l")

    cli.run("download", "work", "out")
    cli.run("download", "work-worker1", "~/sky_workdir/out/l", "renamed")
    missing = cli.run("download", "work", "nothing", check=False)

    assert (cli.cwd / "out/l").read_text() == "0\n"
    assert (cli.cwd / "renamed").read_text() == "1\n"
    assert "nothing does not exist" in missing.stderr
    assert sorted(os.listdir(cli.cwd)) == ["out", "renamed"]


def test_a_downloaded_checkpoint_neither_replaces_nor_deletes_the_jobs(cli, on_local):
    write(cli.cwd, {"train.py": ""})
    on_local(workdir=str(cli.cwd), run="echo epoch1 > checkpoint")
    cli.run("download", "work", "checkpoint")
    cli.run("exec", "work", "echo epoch9 > checkpoint")

    assert "Kept checkpoint" in sync(cli).stderr
    (cli.cwd / "checkpoint").unlink()
    sync(cli)

    assert (workdirs(cli)[0] / "checkpoint").read_text() == "epoch9\n"


def test_a_workers_files_can_be_saved_after_the_head_is_lost(cli, on_local):
    on_local(num_nodes=2, run="echo result > file; mkdir -p ~/../stray")
    machine.delete(workdirs(cli)[0].parent)

    cli.run("download", "work-worker1", "file")

    assert (cli.cwd / "file").read_text() == "result\n"
    assert "head missing" in cli.run("status", "--refresh").stdout
    cli.run("down", "-y", "work")


def test_another_folder_takes_nothing_from_under_a_running_job(cli, on_local):
    write(cli.cwd, {"code/train.py": "first", "data/set.csv": "", "fork/train.py": "second"})
    wait = "until [ -e ~/go ]; do sleep 0.05; done; cat train.py"
    on_local("-d", "--workdir", "code", run=wait)

    assert cli.run("exec", "work", "--workdir", "data", "ls").stdout == "set.csv\ntrain.py\n"
    forked = cli.run("exec", "work", "--workdir", "fork", "cat train.py; ls; touch ~/go")

    assert forked.stdout == "secondset.csv\ntrain.py\n"
    assert "its own copy" in forked.stderr
    assert cli.run("logs", "work", 1).stdout.strip() == "first"


@pytest.mark.slow
def test_a_launch_from_other_folders_deletes_nothing(cli, on_local):
    write(cli.cwd, {"a/one": "", "b/two": ""})

    for folder in "ab":
        result = on_local(workdir=folder, file_mounts={"~/m": folder}, run="echo * ~/m/* | wc -w")

    assert result.stdout == "4\n"


@pytest.mark.slow
def test_a_launch_replaces_no_other_folders_file_under_a_running_job(cli, on_local):
    write(cli.cwd, {"a/same": "a", "b/same": "b"})
    wait = "until [ -e ~/go ]; do sleep 0.05; done; cat same ~/m/same"
    on_local("-d", workdir="a", file_mounts={"~/m": "a"}, run=wait)

    for keys in ({"file_mounts": {"~/m": "b"}}, {"workdir": "b", "setup": "true"}):
        refused = on_local(**keys, run="true", check=False)
        assert refused.exit_code == 1 and "sky-ext cancel work 1" in refused.stderr

    assert on_local(workdir="b", run="cat same; touch ~/go").stdout == "b"
    assert cli.run("logs", "work", 1).stdout.strip() == "aa"
