from pathlib import Path

import pytest

from sky_ext.task.spec import Bucket, GitSource


def test_local_paths_become_absolute(read, monkeypatch):
    here = Path.cwd()
    monkeypatch.setenv("HOME", str(here))
    Path("data").mkdir()
    Path("a b.txt").touch()
    task = read("""
        workdir: ~/data
        file_mounts:
          /data/: ./data
          ~/.note: a b.txt
          /etc/app/: a b.txt
          ./inputs: data
        """)
    assert task.workdir == here / "data"
    assert task.file_mounts == {
        "/data": here / "data",
        "~/.note": here / "a b.txt",
        "/etc/app/a b.txt": here / "a b.txt",
        "~/sky_workdir/inputs": here / "data",
    }


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("s3://b/x/y/", Bucket("/m", "s3", "b", "x/y")),
        ("gs://b", Bucket("/m", "gcs", "b")),
        ("R2://b", Bucket("/m", "r2", "b")),
        ("oci://b", Bucket("/m", "oci", "b")),
        ("oci://B@us-sanjose-1", Bucket("/m", "oci", "B", region="us-sanjose-1")),
        ("oci://b@uk-london-1/x@y", Bucket("/m", "oci", "b", "x@y", region="uk-london-1")),
        (
            "{name: b@uk-london-1, store: oci, mode: COPY}",
            Bucket("/m", "oci", "b", create=True, region="uk-london-1"),
        ),
        ("nebius://b", Bucket("/m", "nebius", "b")),
        ("cw://b", Bucket("/m", "coreweave", "b")),
        ("vastdata://b", Bucket("/m", "vastdata", "b")),
        ("cos://eu-de/b/x", Bucket("/m", "ibm", "b", "x", region="eu-de")),
        ("https://me.blob.core.windows.net/b/x", Bucket("/m", "azure", "b", "x", account="me")),
        ("{source: 's3://b'}", Bucket("/m", "s3", "b", mode="MOUNT")),
        ("{source: 'gs://b', store: GCS, mode: copy}", Bucket("/m", "gcs", "b")),
        (
            "{name: b, store: Azure, mode: mount_cached, persistent: true}",
            Bucket("/m", "azure", "b", mode="MOUNT_CACHED", create=True),
        ),
        *(
            (f"{{name: b, store: {store}}}", Bucket("/m", store, "b", mode="MOUNT", create=True))
            for store in ("s3", "gcs", "r2", "ibm", "oci", "nebius", "coreweave", "vastdata")
        ),
    ],
)
def test_each_way_to_name_a_bucket_gives_it(read, source, expected):
    task = read(f"file_mounts:\n  /m: {source}")
    assert (task.buckets, task.notices) == ((expected,), ())


@pytest.mark.parametrize(("source", "names"), [("a", "a"), ("[a, null, b]", "ab")])
def test_a_local_source_is_uploaded_to_the_named_bucket(read, source, names):
    Path("a").mkdir()
    Path("b").touch()
    (bucket,) = read(f"file_mounts: {{/m: {{name: n, store: s3, source: {source}}}}}").buckets
    assert bucket.uploads == tuple(Path.cwd() / name for name in names)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{name: b}", "s3 is taken"),
        ("{name: b, store: s3, persistent: false}", "never deleted"),
        ("{name: a, source: 's3://b'}", "The URL names the bucket"),
        ("s3://b/$RUN", "$RUN stays as written"),
    ],
)
def test_what_is_assumed_about_a_bucket_is_said(read, source, words):
    task = read(f"file_mounts:\n  /m: {source}")
    assert (task.buckets[0].store, task.buckets[0].name) == ("s3", "b")
    assert words in task.notices[0]


def test_each_way_to_name_a_volume_gives_it(read):
    task = read("{volumes: {/a/: a, /b: {name: b}}, file_mounts: {/c: {name: c, store: volume}}}")
    assert (task.volumes, task.buckets) == ({"/a": "a", "/b": "b", "/c": "c"}, ())


def test_variables_are_filled_in_once_before_validation_and_only_in_mounts(read):
    task = read(
        """
        envs: {STORE: , N: one, ODD: 'a": $N'}
        secrets: {TOKEN: hunter2}
        workdir: {url: 'https://$TOKEN@example.com/r.git', ref: $N}
        file_mounts:
          /$N: {name: 'b-${N}', store: $STORE}
          /odd: s3://b/$ODD/${N:-x}
        volumes: {/v: $N}
        resources: {region: $N}
        run: echo $N
        """,
        *("--env", "STORE=GCS"),
    )
    assert task.workdir == GitSource("https://hunter2@example.com/r.git", "one")
    assert "hunter2" not in repr(task)
    assert task.buckets == (
        Bucket("/one", "gcs", "b-one", mode="MOUNT", create=True),
        Bucket("/odd", "s3", "b", 'a": $N/${N:-x}'),
    )
    assert task.volumes == {"/v": "one"}
    assert (task.candidates[0].region, task.run) == ("$N", "echo $N")


def test_a_missing_variable_is_the_only_complaint_about_its_mount(refusal):
    message = refusal("envs: {B: }\nfile_mounts: {/m: {name: $B, store: $B}, /n: {source: $B}}")
    assert message.startswith("task.yaml, line 1: The env B has no value.")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("workdir: gone", "'gone' does not exist here"),
        ("workdir: task.yaml", "is a file"),
        ("workdir: git@example.com:a/b.git", "{url: URL}"),
        ("workdir: {ref: main}", "repository is not named"),
        ("file_mounts: {/m: gone}", "'gone' does not exist here"),
        ("file_mounts: {/m: }", "has no source"),
        ("file_mounts: {/: .}", "is not a place to mount at"),
        ("file_mounts: {~/../x: .}", "is not a place to mount at"),
        ("file_mounts: {'s3://b': /m}", "path on the node first"),
        ("{file_mounts: {/m: .}, volumes: {/m/: v}}", "Two things are mounted"),
        ("file_mounts: {/m: 'https://example.com/a.zip'}", "fetch others in `setup`"),
        ("file_mounts: {/m: 'hf://a/b'}", "hf download"),
        ("file_mounts: {/m: {name: b, store: hf}}", "hf download"),
        ("{envs: {B: ''}, file_mounts: {/m: 's3://$B/x'}}", "'s3://$B/x' has no valid bucket name"),
        ("file_mounts: {/m: {source: .}}", "names no bucket"),
        ("file_mounts: {/m: {source: ['s3://b']}}", "local paths only"),
        ("file_mounts: {/m: {source: 's3://b', store: r2}}", "the URL is of s3"),
        ("file_mounts: {/m: {name: b, mode: mont}}", "MOUNT, COPY, MOUNT_CACHED"),
        ("volumes: {data: v}", "absolute path"),
        ("volumes: {/v: }", "names no volume"),
    ],
)
def test_a_wrong_mount_is_refused_with_its_cause(refusal, text, words):
    assert words in refusal(text)


def test_a_path_beside_the_file_and_not_here_is_pointed_out(refusal):
    Path("project/src").mkdir(parents=True)
    Path("project/t.yaml").write_text("workdir: src")
    assert "Run the command in project." in refusal(None, "project/t.yaml")
