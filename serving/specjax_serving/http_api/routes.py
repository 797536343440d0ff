"""The routes that generate, each with its body and its reply. A line of a batch may name any of them."""

from __future__ import annotations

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
    """A URL's class of body, the function that turns a body into a query and a reply, and its errors."""

    summary: str  # For `/openapi.json`.
    body: type[bodies.Body]
    prepare: Callable[[Service, Any, str], Prepared]
    format: wire.WireFormat = wire.CHAT


def _chat(service: Service, body: bodies.Chat, request_id: str) -> Prepared:
    return body.to_query(service.model), ChatReply(service, body, request_id)


def _text(service: Service, body: bodies.Text, request_id: str) -> Prepared:
    return body.to_query(service.model), TextReply(service, body, request_id)


def _responses(service: Service, body: Responses, request_id: str) -> Prepared:
    chat = body.to_chat(service.model)
    reply = ResponsesReply(service, body, chat, request_id)
    return chat.to_query(service.model), reply


def _messages(service: Service, body: Messages, request_id: str) -> Prepared:
    chat = body.to_chat(service.model)
    reply = MessagesReply(service.model, chat, request_id)
    return chat.to_query(service.model), reply


ROUTES = {
    "/v1/chat/completions": Route(
        "Answer a conversation in the form of OpenAI's chat completions.", bodies.Chat, _chat
    ),
    "/v1/completions": Route("Continue prompts of text or token ids.", bodies.Text, _text),
    "/v1/responses": Route(
        "Answer a conversation in the form of OpenAI's Responses API. Nothing is stored.",
        Responses,
        _responses,
        wire.RESPONSES,
    ),
    "/v1/messages": Route(
        "Answer a conversation in the form of Anthropic's Messages API.", Messages, _messages, wire.MESSAGES
    ),
}
