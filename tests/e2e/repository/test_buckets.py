"""s3:// against MinIO, az:// against Azurite, and gs:// against MinIO standing in for Google."""

import hashlib
import json
import os
import pty
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import boto3
import numpy as np
import pytest
from azure.storage.blob import ContainerClient, ContentSettings, generate_container_sas

from harness import buckets, models
from harness.calls import grpc_raw
from harness.handlers import graph, handler, python_node
from harness.server import CORKAGE, Server, run_corkage, wait_until, write_config
from harness.stand_ins import AnyKeysBucket, answering
from harness.text_models import TextModel, assert_close, embed, unit_length
from harness.traffic import Traffic, amount

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "testersecret", "AWS_REGION": "us-east-1"}
AZURE_KEY = "dGVzdA=="
pytestmark = pytest.mark.usefixtures("no_metadata_service")


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    environment = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "testersecret"}
    environment |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")

    def arguments(port):
        return ["server", folder / "data", "--certs-dir", folder / "certs", "--address", f"127.0.0.1:{port}", "--quiet"]

    with buckets.running("minio", arguments, environment, "/minio/health/cluster") as port:
        keys = {"aws_access_key_id": "tester", "aws_secret_access_key": "testersecret", "region_name": "us-east-1"}
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", **keys)
        for bucket in ("models", "public"):
            client.create_bucket(Bucket=bucket)
        anyone_reads = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        anyone_reads["Resource"] = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
        client.put_bucket_policy(
            Bucket="public", Policy=json.dumps({"Version": "2012-10-17", "Statement": [anyone_reads]})
        )
        yield port, lambda key, content, bucket="models": client.put_object(Bucket=bucket, Key=key, Body=content)


def connection_string(address, secret=f"AccountKey={AZURE_KEY}"):
    return f"DefaultEndpointsProtocol=http;AccountName=test;{secret};BlobEndpoint=http://{address}/test;"


@pytest.fixture(scope="module")
def azurite():
    def arguments(port):
        quiet = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        return ["--blobHost", "127.0.0.1", "--blobPort", port, *quiet]

    with buckets.running("azurite-blob", arguments, {"AZURITE_ACCOUNTS": f"test:{AZURE_KEY}"}, "/") as port:
        container = ContainerClient.from_connection_string(connection_string(f"127.0.0.1:{port}"), "models")
        container.create_container()
        yield port, lambda key, content: container.upload_blob(key, content, overwrite=True)


class Cloud:
    def __init__(self, scheme, port, put):
        self.root, self.put, self.relay = f"{scheme}://models", put, buckets.Relay(port)
        address = self.relay.address
        if scheme == "s3":
            self.env = KEYS | {"S3_ENDPOINT": address}
            self.wrong_env = self.env | {"AWS_SECRET_ACCESS_KEY": "d3JvbmdrZXk="}
        else:
            self.env = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(address)}
            self.wrong_env = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(address, "AccountKey=d3JvbmdrZXk=")}


@pytest.fixture(params=["s3", "az"])
def cloud(request):
    made = Cloud(request.param, *request.getfixturevalue("minio" if request.param == "s3" else "azurite"))
    with closing(made.relay):
        yield made


@pytest.fixture
def adder(tmp_path):
    return lambda value: models.adder(tmp_path / "upload.onnx", value).read_bytes()


def inspected(location, env):
    return run_corkage("inspect", location, "--json", env=os.environ | env)


def test_new_versions_replacements_and_an_outage(cloud, adder):
    cloud.put("live/1/model.onnx", adder(1))
    cloud.put("live-other/9/model.onnx", adder(9))
    flags = ["--model_name", "m", "--model_path", f"{cloud.root}/live", "--file_system_poll_wait_seconds", 0.05]
    with Server(*flags, env=cloud.env) as server, Traffic(server, "m", clients=2) as traffic:
        cloud.put("live/2/model.onnx", adder(2))
        traffic.wait_for(2, 2)
        cloud.relay.is_cut = True
        wait_until(lambda: cloud.relay.dropped > 9 and server.failure("m"))
        traffic.wait_for(2, 2)
        cloud.put("live/2/model.onnx", adder(3))
        cloud.relay.is_cut = False
        traffic.wait_for(2, 3)
        assert not server.failure("m")
        assert server.log.count("Cannot find the files") == 1


def test_a_restart_downloads_nothing(cloud, tmp_path):
    path = models.ir_dense(tmp_path / "m.xml")
    for file in (path, path.with_suffix(".bin")):
        cloud.put(f"with space/żółć{file.suffix}", file.read_bytes())
    config = {
        "file": {"base_path": f"{cloud.root}/with space/żółć.xml"},
        "flat": {"base_path": f"{cloud.root}/with space/"},
    }
    flags = ["--config_path", write_config(tmp_path / "config.json", config), "--cache_dir", tmp_path / "own"]
    x = np.ones((1, 64), "f")
    for downloads in (2, 0):
        cloud.relay.sent.clear()
        with Server(*flags, env=cloud.env) as server:
            for name in config:
                np.testing.assert_allclose(grpc_raw(server, name, {"x": x})["y"], models.dense_answer(x), atol=2e-2)
        assert cloud.relay.sent.count(b".bin HTTP") == downloads
    assert not list((tmp_path / "own/downloads").rglob(".unfinished*"))


def test_a_damaged_download_replaces_nothing_and_a_damaged_cache_is_mended(adder, tmp_path):
    bucket = buckets.HashingBucket({"m/1/model.onnx": adder(1)})
    flags = ["--model_name=m", "--model_path=s3://b/m", "--cache_dir", tmp_path, "--file_system_poll_wait_seconds=0"]
    with answering(bucket) as url:
        with Server(*flags, env={"S3_ENDPOINT": url}) as server:
            bucket.objects["m/1/model.onnx"], bucket.damaged["m/1/model.onnx"] = adder(2), adder(3)
            server.reload()
            assert (amount(server, "m"), "1/model.onnx arrived damaged: its MD5" in server.failure("m")) == (1, True)
            bucket.damaged.clear()
            server.reload()
            assert amount(server, "m") == 2
        for cached in tmp_path.glob("downloads/**/model.onnx"):
            cached.write_bytes(adder(3))
        with Server(*flags, env={"S3_ENDPOINT": url}) as server:
            assert amount(server, "m") == 2


def test_a_sleeping_model_outlasts_a_bad_upload_and_the_loss_of_its_download(adder, tmp_path):
    bucket = buckets.HashingBucket({"m/1/model.onnx": adder(1)})
    flags = ["--model_name=m", "--model_path=s3://b/m", "--cache_dir", tmp_path, "--idle_unload_seconds=0.05"]
    with answering(bucket) as url, Server(*flags, env={"S3_ENDPOINT": url}) as server:
        wait_until(lambda: not server.runtime("m")["loaded"])
        (download,), (copy,) = (tmp_path.glob(f"{folder}/**/model.onnx") for folder in ("downloads", "copies"))
        assert copy.samefile(download)
        download.unlink()
        bucket.objects["m/1/model.onnx"] = b"junk"
        assert (amount(server, "m"), "model.onnx" in server.failure("m")) == (1, True)


def test_a_tag_under_a_key_from_kms_is_not_taken_for_a_hash(adder):
    with answering(buckets.HashingBucket({"m/1/model.onnx": adder(1)}, uses_kms=True)) as url:
        assert inspected("s3://b/m", KEYS | {"S3_ENDPOINT": url}).stderr == ""


def test_a_blob_is_checked_against_its_content_md5(azurite, adder):
    port, put = azurite
    blob = put("hashed/1/model.onnx", adder(1))
    blob.set_http_headers(ContentSettings("application/octet-stream", content_md5=hashlib.md5(adder(2)).digest()))
    token = generate_container_sas("test", "models", AZURE_KEY, permission="rl", expiry="2999-01-01T00:00:00Z")
    for secret in (f"AccountKey={AZURE_KEY}", f"SharedAccessSignature={token}"):
        environment = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(f"127.0.0.1:{port}", secret)}
        assert "arrived damaged: its MD5" in inspected("az://models/hashed", environment).stderr


def test_no_key_hides_a_file(adder, tmp_path):
    body = "return [Tensor('y', np.array([[len(os.listdir(Path(__file__).with_name('data')))]]))]"
    objects = {"code/model.py": handler(tmp_path / "h.py", body).read_bytes()}
    objects |= {"code/data/-a": b"a", "code/data/b": b"b", "code/data//stray": b""}
    objects |= {"m/1/model.onnx": adder(1), "m/1/model.onnx/": b"", "m/1/model.onnx/stray": b""}
    config = {"m": {"base_path": "s3://b/m"}, "code": {"base_path": "s3://b/code", "trust_remote_code": True}}
    flags = ["--config_path", write_config(tmp_path / "config.json", config)]
    with answering(AnyKeysBucket(objects)) as url, Server(*flags, env={"S3_ENDPOINT": url}) as server:
        assert (amount(server, "m"), "code/data/ cannot be listed" in server.failure("code")) == (1, True)
        objects["m/1/model.onnx"] = adder(2)
        del objects["code/data//stray"]
        server.reload()
        assert (amount(server, "m"), amount(server, "code")) == (2, 2)


def test_new_weights_wait_until_their_graph_is_uploaded_even_if_that_is_the_same(minio, tmp_path):
    (port, put), x = minio, np.ones((1, 64), "f")
    old, new = (models.ir_dense(tmp_path / f"{seed}/m.xml", seed) for seed in (0, 1))
    for file in (old, old.with_suffix(".bin")):
        put(f"pair/{file.name}", file.read_bytes())
    flags = ["--model_name=m", "--model_path=s3://models/pair", "--file_system_poll_wait_seconds=0.05"]
    with Server(*flags, env=KEYS | {"S3_ENDPOINT": f"127.0.0.1:{port}"}) as server:
        put("pair/m.bin", new.with_suffix(".bin").read_bytes())
        wait_until(lambda: "'m.bin' has changed and 'm.xml' has not" in server.failure("m"))
        put("pair/m.xml", old.read_bytes())
        wait_until(lambda: not server.failure("m"))
        np.testing.assert_allclose(grpc_raw(server, "m", {"x": x})["y"], models.dense_answer(x, 1), atol=2e-2)


def test_the_files_that_a_model_or_its_triton_config_names_are_fetched_and_watched(cloud, tmp_path):
    path = models.adder_with_weights_in(tmp_path / "own.onnx", "parts/deep/w", 1)
    cloud.put("named/1/own.onnx", path.read_bytes())
    cloud.put("named/1/unrelated.dat", b"")
    cloud.put("named/2/own.onnx", b"not pinned")
    cloud.put("named/config.pbtxt", b"version_policy { specific { versions: 1 } }")
    cloud.put("named/1/parts/deep/w", np.full(4, 1, "f").tobytes())
    config = {"file": {"base_path": f"{cloud.root}/named/1/own.onnx"}, "folder": {"base_path": f"{cloud.root}/named"}}
    flags = ["--config_path", write_config(tmp_path / "config.json", config), "--file_system_poll_wait_seconds", 0]
    with Server(*flags, env=cloud.env) as server:
        assert [(amount(server, name), server.failure(name)) for name in config] == [(1, "")] * 2
        cloud.put("named/1/parts/deep/w", np.full(4, 2, "f").tobytes())
        assert server.reload().status_code == 201
        assert [amount(server, name) for name in config] == [2, 2]
    assert b"unrelated.dat HTTP" not in cloud.relay.sent


@pytest.mark.slow
def test_a_listing_longer_than_a_page(cloud, adder):
    # A page is 1000 keys in S3 and 5000 in Azure, and the newest version sorts last.
    fillers = [f"paged/1/notes/{index}.txt" for index in range(1001 if cloud.root.startswith("s3") else 5001)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: cloud.put(key, b""), fillers))
    for version in (1, 2):
        cloud.put(f"paged/{version}/model.onnx", adder(version))
    assert json.loads(inspected(f"{cloud.root}/paged", cloud.env).stdout)["version"] == "2"
    assert b"continuation-token=" in cloud.relay.sent or b"marker=" in cloud.relay.sent


def test_markers_of_folders_are_not_taken_for_files(cloud, adder, tmp_path):
    body = "return [Tensor('y', np.array([[len(os.listdir(Path(__file__).with_name('data')))]]))]"
    files = {"model/1/model.onnx": adder(4), "code/1/model.py": handler(tmp_path / "h.py", body).read_bytes()}
    files |= {"code/1/data/empty.txt": b""}
    markers = ["model/", "model/1/", "model/1/test_data_set_0/", "code/1/", "code/1/data/", "code/1/data/hollow/"]
    for key, content in (dict.fromkeys(markers, b"") | files).items():
        cloud.put(f"marked/{key}", content)
    config = {"model": {}, "code": {"trust_remote_code": True}}
    config = {name: own | {"base_path": f"{cloud.root}/marked/{name}"} for name, own in config.items()}
    with Server("--config_path", write_config(tmp_path / "config.json", config), env=cloud.env) as server:
        assert [server.failure(name) or amount(server, name) for name in config] == [4, 2]


def test_keys_that_name_no_file_are_passed_over(adder, tmp_path):
    strays = {"top": ["/x", "./x"], "version": ["2//x", "1/../x"], "deep": ["2/logs/a//b", "notes//c"]}
    objects = {f"{name}/{key}": b"stray" for name, keys in strays.items() for key in keys}
    objects |= {f"{name}/{version}/model.onnx": adder(version) for name in strays for version in (1, 2)}
    config = {name: {"base_path": f"s3://b/{name}"} for name in strays}
    config["file"] = {"base_path": "s3://b/version/2/model.onnx"}
    with answering(AnyKeysBucket(objects)) as url:
        with Server(
            "--config_path", write_config(tmp_path / "config.json", config), env={"S3_ENDPOINT": url}
        ) as server:
            assert [server.failure(name) or amount(server, name) for name in config] == [2] * 4
            assert server.log.count("""'version': passed over keys that name no file: Path "version/2//" """) == 1
        # One such key directly in a folder and another further down cannot both be avoided, as the manual says.
        objects["top/2//y"] = b"stray"
        assert 'Path "top/2//y" contained empty path segment' in inspected("s3://b/top", {"S3_ENDPOINT": url}).stderr


def test_a_task_in_a_bucket_needs_no_trust_and_follows_its_files(tmp_path):
    model = TextModel(tmp_path / "m/1", file="onnx/model.onnx").with_modules()
    assert run_corkage("--configure", "--model_path", model.folder).returncode == 0
    objects = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.glob("m/**/*.*")}
    flags = ["--model_name", "m", "--model_path", "s3://b/m"]
    with answering(AnyKeysBucket(objects)) as url, Server(*flags, env={"S3_ENDPOINT": url}) as server:
        assert_close(embed(server, "m", "red wine"), model.means(["red wine"]))
        objects["m/1/1_Pooling/config.json"] = b'{"pooling_mode": "cls"}'
        server.reload()
        assert_close(embed(server, "m", "red wine")[0], unit_length(model.run("red wine")[0]))


def test_a_folder_that_cannot_be_listed_matters_only_if_it_is_needed(azurite, adder):
    """Azurite cannot start a listing after such a key."""
    port, put = azurite
    for key in ("slashes/1/model.onnx", "slashes/logs//a", "slashes/1/notes//b"):
        put(key, adder(1))
    environment = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(f"127.0.0.1:{port}")}
    assert inspected("az://models/slashes", environment).stderr == ""
    for key in ("slashes/2/model.onnx", "slashes/2//c"):
        put(key, adder(2))
    assert "the folder slashes/2/ cannot be listed" in inspected("az://models/slashes", environment).stderr


def test_wrong_keys_and_wrong_paths(cloud, adder):
    cloud.put("guarded/1/model.onnx", adder(1))
    refused = inspected(f"{cloud.root}/guarded", cloud.wrong_env)
    assert refused.returncode == 1, refused.stderr
    assert refused.stderr.count("\n") == 1, refused.stderr
    assert "403" in refused.stderr
    assert "d3JvbmdrZXk" not in refused.stderr
    assert inspected(f"{cloud.root}/guard", cloud.env).stderr == f"corkage: {cloud.root}/guard does not exist\n"


def test_s3_by_host_by_profile_and_anonymously_and_gs(minio, adder, tmp_path):
    port, put = minio
    put("org/m/1/model.onnx", adder(4), "public")
    put("private/1/model.onnx", adder(5))
    config = {
        "anonymous": {"base_path": f"s3://127.0.0.1:{port}/public/org/m"},
        "google": {"base_path": "gs://public/org/m"},
        "private": {"base_path": f"s3://127.0.0.1:{port}/models/private"},
        "share": {"base_path": "azfs://share/m"},
        "azure": {"base_path": "az://container/m"},
    }
    flags = ["--config_path", write_config(tmp_path / "config.json", config)]
    with Server(*flags, env={"STORAGE_EMULATOR_HOST": f"127.0.0.1:{port}"}) as server:
        assert (amount(server, "anonymous"), amount(server, "google")) == (4, 4)
        assert "403" in server.failure("private")
        assert "azfs:// is not supported" in server.failure("share")
        assert "AZURE_STORAGE_CONNECTION_STRING" in server.failure("azure")

    (tmp_path / "credentials").write_text("[team]\naws_access_key_id = tester\naws_secret_access_key = testersecret\n")
    profile = {"AWS_PROFILE": "team", "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")}
    assert inspected(config["private"]["base_path"], profile).returncode == 0
    with Server("--model_repository_path", f"s3://127.0.0.1:{port}/public") as server:
        assert amount(server, "org/m") == 4


def test_a_shared_access_signature_works_and_is_never_shown(azurite, adder):
    port, put = azurite
    put("signed/1/model.onnx", adder(1))
    for key, code in ((AZURE_KEY, 0), ("d3JvbmdrZXk=", 1)):
        token = generate_container_sas("test", "models", key, permission="rl", expiry="2999-01-01T00:00:00Z")
        secret = connection_string(f"127.0.0.1:{port}", f"SharedAccessSignature={token}")
        result = inspected("az://models/signed", {"AZURE_STORAGE_CONNECTION_STRING": secret})
        assert result.returncode == code, result.stderr
        assert "sig=" not in result.stderr


def test_progress_shows_on_a_terminal(minio, adder):
    port, put = minio
    put("shown/1/model.onnx", adder(1), "public")
    terminal, other_end = pty.openpty()
    termios.tcsetwinsize(other_end, (24, 100))
    subprocess.run([*CORKAGE, "inspect", f"s3://127.0.0.1:{port}/public/shown"], stderr=other_end, check=True)
    os.close(other_end)
    with open(terminal, "rb", buffering=0) as shown:
        assert b"'1/model.onnx':   0%" in shown.read(2**16)


def test_code_from_a_bucket_runs_only_when_trusted_and_brings_its_data(minio, tmp_path):
    port, put = minio
    ran = tmp_path / "ran"
    body = "return [Tensor('y', np.array([[int(Path(__file__).with_name('data').joinpath('n.txt').read_text())]]))]"
    code = handler(tmp_path / "h.py", body, f"open({str(ran)!r}, 'w').close()").read_bytes()
    text = (graph(tmp_path, "x", "y", python_node("h", "IN:x", "OUT:y")) / "graph.pbtxt").read_bytes()
    files = {"code/1/model.py": code, "code/1/data/n.txt": b"6", "graph/h.py": code, "graph/data/n.txt": b"7"}
    for key, content in (files | {"graph/graph.pbtxt": text}).items():
        put(key, content)

    def configure(**settings):
        return write_config(
            tmp_path / "config.json",
            {name: {"base_path": f"s3://models/{name}"} | settings for name in ("code", "graph")},
        )

    flags = ["--config_path", configure(), "--file_system_poll_wait_seconds", 0]
    with Server(*flags, env=KEYS | {"S3_ENDPOINT": f"127.0.0.1:{port}"}) as server:
        assert all("trust_remote_code" in server.failure(name) for name in ("code", "graph"))
        assert not ran.exists()
        configure(trust_remote_code=True)
        assert server.reload().status_code == 201
        assert amount(server, "code") == 6
        assert amount(server, "graph") == 7
        assert ran.exists()
