"""The hub's real client, against a loopback server that lays out local folders as data sets."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

import pytest

from tests.data_prep.samples import (
    embedded,
    hub_table,
    infos,
    osv5m_layout,
    picture,
    records,
    refusal,
    run,
    save,
    truths,
)
from vlm_rl.data_prep import table

COMMIT = "c0" * 20
# The client reads its address when it is imported, so the converters run in a process of their own.
SCRIPT = """
import importlib, sys
for name, *options in map(str.split, sys.argv[1:]):
    converter = importlib.import_module(f"vlm_rl.data_prep.{name}")
    assert "torch" not in sys.modules
    converter.main(options)
"""


def entry(file, repository):
    kind, name = "file" if file.is_file() else "directory", file.relative_to(repository).as_posix()
    return {"type": kind, "path": name, "size": file.stat().st_size, "oid": "0"}


@pytest.fixture
def hub(tmp_path):
    root, downloads = tmp_path / "hub", []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            match = re.match(
                r"(?:/api)?/datasets/(\w+/\w+)(?:/(tree|resolve|paths-info)/\w+/?([^?]*))?", unquote(self.path)
            )
            if not match or not (path := root / match[1] / (match[3] or "")).exists():
                self.send_response(404)
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if match and (root / match[1]).exists() else "RepoNotFound"
                )
                return self.end_headers()
            if match[2] == "resolve":
                body = path.read_bytes()
                downloads.extend([match[3]] if self.command == "GET" else [])
            elif match[2]:
                asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths")
                listed = path.glob("**/*" if "recursive=true" in self.path.lower() else "*")
                files = filter(Path.exists, map(path.joinpath, asked)) if asked else listed
                body = json.dumps([entry(file, root / match[1]) for file in files]).encode()
            else:
                body = json.dumps({"id": match[1], "sha": COMMIT}).encode()
            self.send_response(200)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield root, f"http://127.0.0.1:{server.server_port}", downloads
        server.shutdown()


def test_hub_ids_download_only_what_is_needed(hub, tmp_path):
    root, address, downloads = hub
    osv5m_layout(root / "lab/streets")
    for shard in range(2):
        problem = {"images": [embedded(shard)], "problem": "<image>Find x.", "answer": str(shard)}
        hub_table(root / f"lab/geometry/data/validation-0000{shard}-of-00002.parquet", [problem] * 2)
    question = {"image": embedded(1), "question": "How many?", "question_id": 7, "answer_type": "number"}
    hub_table(root / "lab/vqa/data/train-00000-of-00001.parquet", [{**question, "answers": [{"answer": "2"}] * 2}])
    hub_table(root / "lab/vqa/data/testdev-00000-of-00001.parquet", [{**question, "answers": None}])
    pair = {"image0": embedded(0), "image1": embedded(1), "sentence": "Red.", "label": 0, "identifier": "dev-1-2-3"}
    labels = {"label": {"_type": "ClassLabel", "names": ["True", "False"]}}
    hub_table(root / "lab/pairs/data/dev-00000-of-00001.parquet", [pair], labels)
    save(root / "lab/drawings/train/metadata.jsonl", {"file_name": "a.png", "text": "A red box."})
    save(root / "lab/drawings/train/a.png", picture(1, "PNG"))
    jobs = [
        "osv5m --source lab/streets --splits test --shards 01",
        "geo3k --source lab/geometry --limit 2",
        "vqa --source lab/vqa",
        "nlvr2 --source lab/pairs",
        "captions --source lab/drawings",
        "vqa --source lab/absent",
    ]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", SCRIPT, *(f"{job} --out {tmp_path / job.split()[0]}" for job in jobs)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert result.returncode == 2 and "error: lab/absent is no file or folder" in result.stderr, result.stderr
    assert downloads[:3] == ["images/test/01.zip", "test.csv", "data/validation-00000-of-00002.parquet"]
    assert "data/validation-00001-of-00002.parquet" not in downloads
    assert len(records(tmp_path / "osv5m/test.parquet")) == 6
    assert records(tmp_path / "geo3k/validation.parquet")[0]["prompt"][0]["content"].startswith("<image>Find x. ")
    assert truths(tmp_path / "vqa/train.parquet") == ['["2", "2"]']
    assert not (tmp_path / "vqa/testdev.parquet").exists()
    assert truths(tmp_path / "nlvr2/dev.parquet") == ["true"]
    assert infos(tmp_path / "nlvr2/dev.parquet", "sentence_id") == ["dev-1-3"]
    assert records(tmp_path / "captions/train.parquet")[0]["images"][0]["bytes"] == picture(1, "PNG")


def test_image_urls_are_downloaded_and_a_dead_one_is_named(hub, tmp_path, capsys):
    root, address, _ = hub
    save(root / "lab/photos/a.jpg", picture(1))
    base = f"{address}/datasets/lab/photos/resolve/main"
    source = save(tmp_path / "t.csv", f"image_url,country\n{base}/a.jpg,FR\ngone.jpg,DE\n")
    assert f"row 1 (line 3): the image '{base}/gone.jpg'" in refusal(capsys, table, source, tmp_path, "--images", base)
    run(table, source, tmp_path, "--images", base, "--skip-bad-rows")
    assert [record["images"][0]["bytes"] for record in records(tmp_path / "train.parquet")] == [picture(1)]


def test_training_reads_a_split_of_a_hub_id(hub, tmp_path):
    root, address, downloads = hub
    for split, count in (("train", 3), ("test", 2)):
        problem = {"images": [embedded(0)], "problem": "<image>Find x.", "answer": split}
        hub_table(root / f"lab/geometry/data/{split}-00000-of-00001.parquet", [problem] * count)
    script = """if True:
        import datasets
        datasets.config.USE_PARQUET_EXPORT = False  # or it would ask a second server
        from tests.data.samples import open_dataset
        rows = open_dataset("lab/geometry@test")
        print(len(rows), rows.row(1).ground_truth, len(rows.row(1).images))
        open_dataset("lab/absent@test")
    """
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "2 test 1\n" and downloads, result.stderr
    assert "lab/absent is no file or folder, and as a hub data set it cannot be read" in result.stderr
