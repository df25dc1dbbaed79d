"""These servers load no model, so 503 is the answer to a request that is let in."""

import pytest
from fastapi.testclient import TestClient

from spec_jax import InputError
from spec_jax.serve.app import Service
from spec_jax.serve.options import ServeOptions

PAGE = "https://other.example"
EVERYWHERE = {"host": "0.0.0.0"}


def client_of(key=None, **options):
    return TestClient(Service(ServeOptions(**options), "m", key).app(), "http://localhost:8000")


@pytest.mark.parametrize(
    "options, headers, is_let_in",
    [
        ({}, {}, True),
        ({}, {"Host": "127.0.0.1:9"}, True),
        ({}, {"Host": "[::1]:9"}, True),
        ({}, {"Host": "LocalHost."}, True),
        ({}, {"Origin": "http://localhost:8000"}, True),
        ({}, {"Origin": PAGE}, False),
        ({}, {"Origin": "null"}, False),
        ({}, {"Origin": "http://localhost:3000"}, False),
        ({}, {"Host": "other.example", "Origin": "http://other.example"}, False),
        ({}, {"Host": "localhost.other.example"}, False),
        ({}, {"Host": "192.0.2.7"}, False),
        ({}, {"Host": "[::1"}, False),
        (EVERYWHERE, {"Host": "192.0.2.7:8000"}, True),
        (EVERYWHERE, {"Host": "other.example"}, False),
        ({"allowed_hosts": "a.example, Other.example"}, {"Host": "other.example:80"}, True),
        ({"allowed_hosts": "*"}, {"Host": "other.example"}, True),
        ({"allowed_hosts": "*"}, {"Origin": PAGE}, False),
        ({"allowed_origins": f"{PAGE}/"}, {"Origin": PAGE}, True),
        ({"allowed_origins": "*"}, {"Origin": PAGE}, True),
        ({"key": "k"}, {"Host": "other.example", "Origin": PAGE}, True),
        ({"key": "k", "allowed_hosts": "a.example"}, {"Host": "other.example"}, False),
    ],
)
def test_a_foreign_host_or_origin_is_refused(options, headers, is_let_in):
    client, headers = client_of(**options), headers | {"Authorization": "Bearer k"}
    answers = (
        client.get("/health", headers=headers),
        client.post("/v1/completions", headers=headers),
    )
    assert [answer.status_code for answer in answers] == [503 if is_let_in else 403] * 2
    assert is_let_in or "--allowed_" in answers[0].json()["error"]["message"]


def test_an_allowed_page_may_read_its_answers():
    asking = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization"
    for options, expected in [({"allowed_origins": PAGE}, PAGE), ({}, None)]:
        answer = client_of(**options).options("/v1/completions", headers=asking)
        assert answer.headers.get("Access-Control-Allow-Origin") == expected


@pytest.mark.parametrize("options", [{"allowed_origins": "a.example"}, {"allowed_hosts": PAGE}])
def test_a_list_that_could_never_match_is_refused(options):
    with pytest.raises(InputError, match=r"is \* or"):
        ServeOptions(**options)
