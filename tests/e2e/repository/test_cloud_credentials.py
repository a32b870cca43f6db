"""Whose name a bucket is asked in. For S3, AWS's own library says what is right."""

import json
import os
import re
from contextlib import ExitStack
from urllib.parse import parse_qsl, urlsplit

import boto3
import pytest

from corkage.formats.locations import open_storage
from corkage.storage.interface import StorageError
from harness import models
from harness.certificates import make_certificate
from harness.server import Server, run_corkage
from harness.stand_ins import AnyKeysBucket, answering
from harness.traffic import amount

pytestmark = pytest.mark.usefixtures("no_metadata_service")

PROFILES = """
[profile keys]
region = eu-north-1
aws_access_key_id = of-the-profile
aws_secret_access_key = secret
[profile only-region]
region = eu-south-1
[profile web]
region = eu-west-3
role_arn = arn:aws:iam::123456789012:role/role-of-the-profile
web_identity_token_file = {token}
[profile chained]
role_arn = arn:aws:iam::123456789012:role/other
source_profile = keys
[profile sso]
sso_session = company
[profile process]
credential_process = /bin/false
"""
SOURCES = {
    "keys": {"AWS_ACCESS_KEY_ID": "of-the-environment", "AWS_SECRET_ACCESS_KEY": "secret"},
    "web": {"AWS_WEB_IDENTITY_TOKEN_FILE": "{token}", "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/role-of-the-pod"},
    "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "{agent}", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "{token}"},
    "agent": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "{agent}", "AWS_CONTAINER_AUTHORIZATION_TOKEN": "a-token"},
    "default-region": {"AWS_DEFAULT_REGION": "ap-east-1"},
}
EXPIRY = "2999-01-01T00:00:00Z"


def token_service(request):
    role = dict(parse_qsl(f"{urlsplit(request.path).query}&{request.body.decode()}"))["RoleArn"].rpartition("/")[2]
    fields = {"AccessKeyId": role, "SecretAccessKey": "secret", "SessionToken": "token", "Expiration": EXPIRY}
    text = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    for around in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
        text = f"<{around}>{text}</{around}>"
    return 200, {}, text.encode()


def container_agent(request):
    if request.headers["authorization"] != "a-token":
        return 401, {}, b""
    fields = {"AccessKeyId": "of-the-container", "SecretAccessKey": "secret", "Token": "token", "Expiration": EXPIRY}
    return 200, {}, json.dumps(fields).encode()


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """Sets the variables of a profile and of other sources, with every service on loopback. Gives the bucket."""
    bucket = AnyKeysBucket({"m/1/model.onnx": models.adder(tmp_path / "m.onnx").read_bytes()})
    certificate, token, config = make_certificate(tmp_path / "tls"), tmp_path / "token", tmp_path / "config"
    token.write_text("a-token")
    config.write_text(PROFILES.format(token=token))
    with ExitStack() as services:
        agent = services.enter_context(answering(container_agent))
        always = {
            "S3_ENDPOINT": services.enter_context(answering(bucket)),
            "AWS_ENDPOINT_URL_STS": services.enter_context(answering(token_service, certificate)),
            **dict.fromkeys(["SSL_CERT_FILE", "AWS_CA_BUNDLE"], str(certificate[0])),
            "AWS_CONFIG_FILE": str(config),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

        def use(profile, sources):
            given = {name: value for source in sources.split() for name, value in SOURCES[source].items()}
            for name, value in (always | given | {"AWS_PROFILE": profile}).items():
                monkeypatch.setenv(name, value.format(token=token, agent=agent))
            return bucket

        yield use


def signer(bucket):
    return re.search(r"Credential=([^/]+)/\d+/([^/]+)/s3/", bucket.authorizations[-1]).groups()


@pytest.mark.parametrize(
    ("profile", "sources"),
    [
        ("keys", ""),
        ("keys", "default-region"),
        ("keys", "keys"),
        ("keys", "web"),
        ("keys", "container"),
        ("only-region", "web"),
        ("only-region", "container"),
        ("only-region", "agent"),
        ("only-region", "keys web container default-region"),
        ("only-region", "web container"),
        ("web", ""),
        ("web", "container"),
    ],
)
def test_the_order_is_that_of_aws(aws, profile, sources):
    bucket, session = aws(profile, sources), boto3.Session()
    open_storage("s3://b/m", None).list_root(force=True)
    assert signer(bucket) == (session.get_credentials().access_key, session.region_name)


def test_a_server_takes_a_web_identity_beside_a_profile(aws):
    bucket = aws("only-region", "web")
    with Server("--model_name", "m", "--model_path", "s3://b/m") as server:
        assert amount(server, "m") == 1
    assert signer(bucket) == ("role-of-the-pod", "eu-south-1")


def test_an_agent_that_refuses_is_an_error(aws, monkeypatch):
    aws("only-region", "agent")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", "wrong")
    with pytest.raises(StorageError, match="401"):
        open_storage("s3://b/m", None).list_root(force=True)


def test_aws_region_comes_first(aws, monkeypatch):
    bucket = aws("keys", "default-region")
    monkeypatch.setenv("AWS_REGION", "sa-east-1")
    open_storage("s3://b/m", None).list_root(force=True)
    assert signer(bucket) == ("of-the-profile", "sa-east-1")


@pytest.mark.parametrize(
    ("profile", "sources", "cause"),
    [
        ("chained", "web container", "uses role_arn, which is not supported"),
        ("sso", "container", "uses sso_session"),
        ("process", "", "uses credential_process"),
        ("only-region", "", "no keys for the profile 'only-region'"),
    ],
)
def test_a_profile_that_cannot_be_followed_is_named_and_nobody_else_signs(aws, profile, sources, cause):
    bucket = aws(profile, sources)
    with pytest.raises(StorageError, match=cause):
        open_storage("s3://b/m", None)
    assert not bucket.authorizations


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"type": "external_account", "audience": "a"}', "credentials of the type 'external_account' are not supp"),
        ('{"type": "impersonated_service_account"}', "'impersonated_service_account' are not supported; use a"),
        ("-----BEGIN PRIVATE KEY-----", "cannot be read: it is not a JSON object with a type"),
    ],
)
def test_google_credentials_that_cannot_be_used_are_named(tmp_path, text, cause):
    (tmp_path / "google.json").write_text(text)
    with answering(AnyKeysBucket({})) as url:
        variables = {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "google.json"), "STORAGE_EMULATOR_HOST": url}
        assert cause in run_corkage("inspect", "gs://b/m", env=os.environ | variables).stderr
