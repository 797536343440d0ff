"""The server's settings that shape a prompt or hide a route, and its check of the tool call parser."""

from unittest import mock

import pytest

from specjax.config import EngineConfig
from specjax.engine import Engine
from specjax.replies.tools import Tools
from specjax_serving.http_api.app import build_app
from specjax_serving.model import Model, Prompt
from specjax_serving.settings import ServerConfig

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
TEMPLATE = "{{ messages[0].content }} {{ reasoning_effort }} {{ tools | length if tools else 0 }}"


@pytest.fixture
def load(target, monkeypatch):
    monkeypatch.setattr(Engine, "warm_up", lambda self: None)

    def model(parser="auto", **settings):
        engine = EngineConfig(model=target, tool_call_parser=parser)
        return Model(engine, ServerConfig(chat_template=TEMPLATE, **settings))

    return model


def test_efforts_are_mapped_and_unused_tools_left_out(load):
    def texts(model):
        return [
            model.encode(
                Prompt("messages", messages=HI, reasoning_effort=effort), Tools.parse(TOOLS, choice)
            ).text
            for effort, choice in (("medium", "none"), ("high", "required"))
        ]

    assert texts(load()) == ["Hi medium 1", "Hi high 1"]
    changed = load(reasoning_effort_map={"medium": "low"}, exclude_tools_when_tool_choice_none=True)
    assert texts(changed) == ["Hi low 0", "Hi high 1"]


@pytest.mark.parametrize(
    ("parser", "asked", "warns"), [("auto", True, True), ("auto", False, False), ("hermes", True, False)]
)
def test_automatic_tool_choice_without_a_parser_starts_with_a_warning(load, caplog, parser, asked, warns):
    load(parser, enable_auto_tool_choice=asked)
    assert ("--enable-auto-tool-choice has no parser" in caplog.text) == warns


@pytest.mark.parametrize("disabled", [False, True])
def test_the_openapi_document_can_be_turned_off(disabled):
    app = build_app(mock.Mock(config=ServerConfig(disable_fastapi_docs=disabled)))
    assert ("/openapi.json" in [route.path for route in app.routes]) != disabled
