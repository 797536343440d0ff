"""The URLs that a line of a batch may name. Each uses the body and the reply of its HTTP route."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from specjax_serving.http_api import bodies, wire
from specjax_serving.http_api.agents.blocks import BlockReply
from specjax_serving.http_api.agents.messages_body import Messages
from specjax_serving.http_api.agents.messages_reply import MessagesReply
from specjax_serving.http_api.agents.responses_body import Responses
from specjax_serving.http_api.agents.responses_reply import ResponsesReply
from specjax_serving.http_api.replies import ChatReply, Reply, TextReply
from specjax_serving.model import Query
from specjax_serving.service import Service

Prepared = tuple[Query, Reply | BlockReply]


class Route(NamedTuple):
    """A URL's class of body, the function that turns such a body into a query and a reply, and its errors."""

    body: type[bodies.Body]
    prepare: Callable[[Service, Any], Prepared]
    format: wire.WireFormat = wire.CHAT


def _chat(service: Service, body: bodies.Chat) -> Prepared:
    return body.to_query(service.model), ChatReply(service, body, {})


def _text(service: Service, body: bodies.Text) -> Prepared:
    return body.to_query(service.model), TextReply(service, body, {})


def _responses(service: Service, body: Responses) -> Prepared:
    chat = body.to_chat(service.model)
    reply = ResponsesReply(service, body, chat, body.request_id or uuid.uuid4().hex)
    return chat.to_query(service.model), reply


def _messages(service: Service, body: Messages) -> Prepared:
    chat = body.to_chat(service.model)
    reply = MessagesReply(service.model, chat, body.request_id or uuid.uuid4().hex)
    return chat.to_query(service.model), reply


ROUTES = {
    "/v1/chat/completions": Route(bodies.Chat, _chat),
    "/v1/completions": Route(bodies.Text, _text),
    "/v1/responses": Route(Responses, _responses, wire.RESPONSES),
    "/v1/messages": Route(Messages, _messages, wire.MESSAGES),
}
