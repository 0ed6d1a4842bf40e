"""`m3pl data`, against a loopback server and miniature archives."""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from clip_patch.errors import InputError
from m3pl.cli.main import main
from m3pl.data import download
from m3pl.data.dataset import DATASETS, PARTS, Counts
from m3pl.data.download import Download, Source, obtain
from m3pl.data.prepare import unpack
from tests import miniatures
from tests.helpers import cli, picture, refusal
from tests.miniatures import WNIDS

PAYLOAD = np.random.RandomState(0).bytes(3_000_000)
CHECKSUM = f"sha256:{hashlib.sha256(PAYLOAD).hexdigest()}"


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path[1:])
        if content is None:
            self.send_error(404)
            return
        if not self.server.has_ranges:
            del self.headers["Range"]
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0])
        self.server.starts.append(start)
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        try:
            self.wfile.write(content[start : self.server.cut])
        except ConnectionError:
            self.close_connection = True

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRIES", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as running:
        running.files, running.starts, running.cut, running.has_ranges = {}, [], None, True
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def archive(name, files):
    content = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(content, "w") as zipped:
            for path, data in files.items():
                zipped.writestr(path, data)
    else:
        with tarfile.open(fileobj=content, mode="w" if name.endswith(".tar") else "w:gz") as tarred:
            for path, data in files.items():
                member = tarfile.TarInfo(path)
                member.size = len(data)
                tarred.addfile(member, io.BytesIO(data))
    return content.getvalue()


def serve(name, files, counts, server, monkeypatch):
    """Point the data set's sources at the server, which has only ``files``."""
    kind = DATASETS.get(name)

    def local(source):
        checksum = source.checksum and f"md5:{hashlib.md5(files.get(source.file, b'')).hexdigest()}"
        return Source(source.url and f"{server.url}/{source.file}", source.url and checksum, source.file)

    local_downloads = [replace(each, sources=tuple(map(local, each.sources))) for each in kind.downloads]
    monkeypatch.setattr(kind, "downloads", local_downloads)
    monkeypatch.setattr(kind, "counts", counts)
    server.files |= files
    return kind


@pytest.fixture
def jpeg():
    return picture("a.jpg").read_bytes()


@pytest.mark.parametrize(
    ("name", "file", "inside", "folder"),
    [
        ("DescribableTextures", "dtd-r1.0.1.tar.gz", "dtd/images", "{name}/"),
        ("DescribableTextures", "mirror-dtd.zip", "dtd/dtd/images", "{name}/"),
        ("EuroSAT", "EuroSAT.zip", "2750", "{name}/"),
        ("Food101", "food-101.tar.gz", "food-101/images", "{name}/"),
        ("OxfordFlowers", "102flowers.tgz", "jpg", ""),
        ("OxfordPets", "images.tar.gz", "images", ""),
        ("SUN397", "SUN397.tar.gz", "SUN397", "a/{name}/"),
        ("UCF101", "UCF-101-midframes.zip", "UCF-101-midframes", "{name}/"),
        ("Caltech101", "101_ObjectCategories.tar.gz", "101_ObjectCategories", "{name}/"),
        ("StanfordCars", "cars_train.tgz", ".", "cars_train/"),
    ],
)
def test_split_file_sets_are_prepared(name, file, inside, folder, jpeg, server, monkeypatch):
    split = miniatures.split(folder)
    files = {file: archive(file, {f"{inside}/{path}": jpeg for part in PARTS for path, _, _ in split[part]})}
    files["caltech-101.zip"] = archive(".zip", {f"caltech-101/{file}": files[file]})
    files["cars_test.tgz"] = archive(".tgz", {"cars_test/00001.jpg": jpeg})
    files[f"split_zhou_{name}.json"] = json.dumps(split).encode()
    kind = serve(name, files, Counts(2, 4, 4, 4), server, monkeypatch)
    assert "Not ready" in refusal(f"data check {kind.config} --root data")
    assert f"{kind.config}: ready" in cli(f"data prepare {kind.config} --root data")
    server.files.clear()
    assert f"{kind.config}: ready" in cli(f"data prepare {kind.config} --root data")


def test_waterbirds_is_prepared(jpeg, server, monkeypatch):
    rows = [f"{n},001.Gull/{n}.jpg,{n % 2},{n // 4},{n // 2 % 2},/o/ocean/1.jpg" for n in range(12)]
    files = {f"001.Gull/{n}.jpg": jpeg for n in range(12)}
    files["metadata.csv"] = "\n".join(["img_id,img_filename,y,split,place,place_filename", *rows]).encode()
    folder = "waterbird_complete95_forest2water2"
    tarred = archive(".tgz", {f"{folder}/{path}": data for path, data in files.items()})
    kind = serve("Waterbirds", {f"{folder}.tar.gz": tarred}, Counts(2, 4, 4, 4), server, monkeypatch)
    cli("data prepare waterbirds --root data")
    assert kind("data").read().test.groups.tolist() == [0, 2, 1, 3]


def test_celeba_is_prepared(jpeg, server, monkeypatch):
    files = {"img_align_celeba.zip": archive(".zip", {"img_align_celeba/1.jpg": jpeg})}
    files |= {"list_attr_celeba.txt": b"1\nBlond_Hair Male\n1.jpg 1 -1", "list_eval_partition.txt": b"1.jpg 2"}
    kind = serve("CelebA", files, Counts(2, 0, 0, 1), server, monkeypatch)
    cli("data prepare celeba --root data")
    assert kind("data").read().test.groups.tolist() == [2]


def test_aircraft_is_prepared(jpeg, server, monkeypatch):
    files = {"images/1.jpg": jpeg, "images/2.jpg": jpeg, "variants.txt": b"707-320\nCessna 172\n"}
    files |= {f"images_variant_{part}.txt": b"1 Cessna 172\n2 707-320\n" for part in PARTS}
    tarred = archive(".tgz", {f"fgvc-aircraft-2013b/data/{path}": data for path, data in files.items()})
    kind = serve("FGVCAircraft", {"fgvc-aircraft-2013b.tar.gz": tarred}, Counts(2, 2, 2, 2), server, monkeypatch)
    cli("data prepare fgvc_aircraft --root data")
    assert kind("data").read().test.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "file", "inside"),
    [
        ("ImageNetA", "imagenet-a.tar", "imagenet-a"),
        ("ImageNetR", "imagenet-r.tar", "imagenet-r"),
        ("ImageNetSketch", "ImageNet-Sketch.zip", "sketch"),
    ],
)
def test_shifts_are_prepared(name, file, inside, jpeg, server, monkeypatch):
    files = {f"{inside}/{wnid}/a.jpg": jpeg for wnid in WNIDS[1:]} | {f"{inside}/README.txt": b"About"}
    kind = serve(name, {file: archive(file, files)}, Counts(3, 0, 0, 3), server, monkeypatch)
    cli(f"data prepare {kind.config} --root data")
    assert kind("data").read().classnames == ("goldfish", "missile", "missile")


def test_imagenet_is_explained_and_then_arranged_from_the_users_archives(jpeg, server, monkeypatch, capsys):
    kind = serve("ImageNet", {}, Counts(2, 2, 2, 2), server, monkeypatch)
    with pytest.raises(SystemExit):
        main(["data", "prepare", "imagenet", "--root", "data"])
    assert capsys.readouterr().out.count("https://image-net.org") == 3

    synsets = np.array([(1, WNIDS[1]), (2, WNIDS[0])], [("ILSVRC2012_ID", "i4"), ("WNID", "O")])
    savemat("meta.mat", {"synsets": synsets})
    kit = {"meta.mat": Path("meta.mat").read_bytes(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n"}
    Path("mine").mkdir()
    for file, files in {
        "img_train.tar": {f"{wnid}.tar": archive(".tar", {f"{wnid}_1.JPEG": jpeg}) for wnid in WNIDS[:2]},
        "img_val.tar": {f"ILSVRC2012_val_0000000{number}.JPEG": jpeg for number in (1, 2)},
        "devkit_t12.tar.gz": {f"ILSVRC2012_devkit_t12/data/{name}": data for name, data in kit.items()},
    }.items():
        Path(f"mine/ILSVRC2012_{file}").write_bytes(archive(file, files))
    cli("data prepare imagenet --root data --archives mine")
    assert kind("data").read().test.paths[0] == f"val/{WNIDS[0]}/ILSVRC2012_val_00000002.JPEG"


def test_check_says_what_is_wrong(capsys):
    miniatures.write_split("data/dtd/split_zhou_DescribableTextures.json", "data/dtd/images", miniatures.split())
    Path("data/dtd/images/cat/val_cat0.jpg").unlink()
    with pytest.raises(SystemExit):
        main(["data", "check", "dtd", "--root", "data"])
    said = capsys.readouterr().out
    assert "2 classes, where 47 are expected" in said and "cat/val_cat0.jpg" in said


def test_a_download_that_cannot_be_resumed_starts_again(server, tmp_path):
    server.files["a.zip"], server.cut, server.has_ranges = PAYLOAD, 2_000_000, False
    wanted = Download((Source(f"{server.url}/a.zip", CHECKSUM),))
    with pytest.raises(InputError, match="is needed"):
        obtain(wanted, tmp_path)
    server.cut = None
    assert obtain(wanted, tmp_path).read_bytes() == PAYLOAD


def test_a_broken_download_is_not_data_and_resumes(server, tmp_path):
    server.files["big.bin"], server.cut = PAYLOAD, 2_000_000
    wanted = Download((Source(f"{server.url}/big.bin", CHECKSUM),))
    with pytest.raises(InputError, match="resumes"):
        obtain(wanted, tmp_path)
    assert not (tmp_path / "big.bin").exists()
    server.cut = None
    assert obtain(wanted, tmp_path).read_bytes() == PAYLOAD
    assert server.starts[-1] > 1_000_000


@pytest.mark.parametrize(
    ("name", "content", "checksum"),
    [
        ("a.zip", b"<!DOCTYPE html><title>Google Drive - Quota exceeded</title>", ""),
        ("a.zip", archive(".zip", {"a": PAYLOAD[:999]})[:500], ""),
        ("a.json", b'{"train": [', ""),
        ("a.bin", b"something else", CHECKSUM),
        ("a.bin", None, ""),
    ],
    ids=["quota page", "half an archive", "half a split", "wrong checksum", "dead link"],
)
def test_a_bad_source_gives_way_to_the_mirror(name, content, checksum, server, tmp_path):
    server.files |= {name: content, "mirror.bin": PAYLOAD}
    sources = Source(f"{server.url}/{name}", checksum), Source(f"{server.url}/mirror.bin", CHECKSUM)
    assert obtain(Download(sources), tmp_path).read_bytes() == PAYLOAD
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_extraction_stays_inside_its_folder(name, tmp_path):
    for member in ("../outside", str(tmp_path / "outside")):
        Path(name).write_bytes(archive(name, {member: b"x"}))
        with pytest.raises(InputError, match="outside its folder"):
            unpack(Path(name), tmp_path / "inside")
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize("keep", [1024, 1700])
def test_a_cut_tar_is_noticed(keep, tmp_path):
    Path("a.tar").write_bytes(archive(".tar", {"a": b"x" * 500, "b": b"y" * 500})[:keep])
    with pytest.raises(InputError, match="damaged"):
        unpack(Path("a.tar"), tmp_path / "out")
