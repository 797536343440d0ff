"""The operators' routes, request ids, and the counts of requests."""

import asyncio
import json
import re

import jsonschema
import pytest
import tiny
from fastapi.openapi.models import OpenAPI
from served import wait_for

from specjax_serving.http_api.middleware import RequestIds

KEY = {"Authorization": "Bearer secret"}
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 1, "stop": "a"},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1, "stop": ["a"]},
    "/v1/messages": {"messages": HI, "max_tokens": 1, "system": [{"type": "text", "text": "a"}]},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1, "tool_choice": "none"},
}


@pytest.mark.parametrize("path", ["/load", "/reset_prefix_cache", "/tokenizer_info", "/openapi.json"])
def test_the_operators_routes_need_the_key(server, path):
    body = {} if "reset" in path else None
    assert (server.request(path, body, {})[0], server.request(path, body)[0]) == (401, 200)


def test_load_counts_the_open_requests(server):
    wait_for(lambda: server.request("/load")[2] == {"server_load": 0})
    endless = {"model": "tiny", "input": "Hi", "stream": True, "extra_body": {"ignore_eos": True}}
    with server.openai() as sdk, sdk.responses.create(**endless), sdk.responses.create(**endless):
        assert server.request("/load")[2] == {"server_load": 2}
    wait_for(lambda: server.request("/load")[2] == {"server_load": 0} and server.is_idle(), 10)


def test_after_a_reset_no_prefix_is_cached(server):
    def cached():
        reply = server.request("/v1/completions", {"prompt": "reset" * 8, "max_tokens": 1})[2]
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached(), cached()) == (0, 32)
    assert server.request("/reset_prefix_cache", b"")[2] == {"success": True}
    assert (cached(), cached()) == (0, 32)


def test_tokenizer_info_has_the_template_and_no_paths(server, model):
    info = server.request("/tokenizer_info")[2]
    assert (info["chat_template"], info["eos_token"]) == (tiny.TEMPLATE, "</s>")
    assert hasattr(tiny.transformers, info["tokenizer_class"]) and str(model) not in json.dumps(info)


def test_the_openapi_document_describes_the_bodies(server):
    document = server.request("/openapi.json")[2]
    OpenAPI.model_validate(document)
    operations = [operation for methods in document["paths"].values() for operation in methods.values()]
    assert len({operation["operationId"] for operation in operations}) == len(operations)
    assert all(operation["summary"] for operation in operations)
    references = set(re.findall(r'"\$ref": "#/components/schemas/(.*?)"', json.dumps(document)))
    assert references == document["components"]["schemas"].keys()
    for path, body in BODIES.items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        validator.validate(body)
        assert not validator.is_valid({}) and not validator.is_valid(body | {"temperature": 3})


@pytest.mark.parametrize("path", BODIES)
def test_the_header_has_the_id_of_the_reply(server, path):
    def ids(fields, headers):
        _, got, reply = server.request(path, BODIES[path] | fields, KEY | headers)
        return got["x-request-id"], re.sub("^[a-z]+[-_]", "", reply["id"])

    (first, in_reply), (second, _) = ids({}, {}), ids({}, {})
    assert first == in_reply != second
    assert ids({"request_id": "b"}, {"X-Request-Id": "a: 1/2"}) == ("a: 1/2", "a: 1/2")
    assert ids({}, {"X-Request-Id": "a" * 999}) == ("a" * 128, "a" * 128)
    assert ids({"request_id": "é\r\nb: c "}, {}) == ("%C3%A9%0D%0Ab: c", "é\r\nb: c ")
    _, headers, stream = server.request(path, BODIES[path] | {"stream": True})
    assert re.search(rf'"id":"[a-z]+[-_]{headers["x-request-id"]}"', stream)
    assert server.request(path, {}, {"X-Request-Id": "refused"})[1]["x-request-id"] == "refused"


def test_a_fault_in_a_route_is_answered_in_the_form_of_its_api():
    async def fail(scope, receive, send):
        raise RuntimeError("a confidential prompt")

    async def keep(message):
        sent.append(message)

    sent, scope = [], {"type": "http", "path": "/v1/messages", "headers": [(b"x-request-id", b"a")]}
    asyncio.run(RequestIds(fail)(scope, None, keep))
    start, content = sent
    assert start["status"] == 500 and (b"request-id", b"a") in start["headers"]
    assert (
        json.loads(content["body"])["error"]["type"] == "api_error" and b"confidential" not in content["body"]
    )


def test_requests_are_counted_by_route_and_status(server):
    before = server.metrics()
    server.request("/v1/messages?beta=true", BODIES["/v1/messages"])
    server.request("/v1/messages", {})
    server.request("/v1/messages", {}, {})
    server.request("/v1/models/tiny")
    server.request("/made/up", method="BREW")
    server.request("/health")
    gained = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert {name: value for name, value in gained.items() if value and "http_requests" in name} == {
        "http_requests_total /v1/messages POST 2xx": 1,
        "http_requests_total /v1/messages POST 4xx": 2,
        "http_requests_total /v1/models/{name} GET 2xx": 1,
        "http_requests_total none other 4xx": 1,
    }
    assert gained["http_request_duration_seconds_count /v1/models/{name} GET"] == 1


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("/v1/embeddings", 404, "does not serve this route"),
        ("/v1/responses/resp_1/cancel", 404, "does not serve this route"),
        ("/chat/completions", 404, "add /v1 to the client's base URL"),
        ("/v1/v1/messages", 404, "take /v1 off the client's base URL"),
        ("/v1/models", 405, "Use GET."),
    ],
)
def test_the_base_url_is_blamed_only_if_it_is_wrong(server, path, status, says):
    got, _, reply = server.request(path, {})
    message = reply["error"]["message"]
    assert got == status and says in message and ("base URL" in message) == ("base URL" in says)
