"""Each message reaches the prompt, or is refused. The templates have the habits of published ones."""

import pytest

from specjax import InputError
from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.checkpoint.messages import warn_if_tools_are_hidden


def template(shown, otherwise="", body="{{ m.content }}"):
    """It shows a message `m` if the condition holds."""
    turn = "[{{ m.role }}:" + body + "]"
    return (
        f"{{% for m in messages %}}{{% if {shown} %}}{turn}{{% else %}}{otherwise}{{% endif %}}{{% endfor %}}"
    )


SPOKEN = "m.role in ['user', 'assistant', 'tool']"
SKIPS = template(f"{SPOKEN} or m.role == 'system'")  # As Qwen3's.
RAISES = template(f"{SPOKEN} or (loop.first and m.role == 'system')", "{{ raise_exception('No.') }}")
FIRST_ONLY = template(f"{SPOKEN} or (loop.first and m.role in ['system', 'developer'])")  # As MiniMax-M3's.


def said(role, content, **more):
    return {"role": role, "content": content, **more}


WELSH, BRIEF, HI = said("developer", "Answer in Welsh."), said("system", "Be brief."), said("user", "Hi")
CALL = {"name": "f", "arguments": '{"a":"é"}'}
CALLING = said("assistant", None, tool_calls=[{"id": "1", "function": CALL}])


@pytest.fixture(scope="module")
def render(target):
    tokenizer = Tokenizer.load(Checkpoint.open(str(target)))

    def rendered(source, *messages, **options):
        tokenizer.use_chat_template(source)
        return tokenizer.render_chat(messages, options)

    return rendered


@pytest.mark.parametrize("source", [SKIPS, RAISES], ids=["skips", "raises"])
def test_a_developer_is_the_system_where_the_template_lacks_the_role(render, source):
    assert render(source, WELSH, HI) == "[system:Answer in Welsh.][user:Hi]"
    assert render(source, BRIEF, HI, WELSH) == "[system:Be brief.\n\nAnswer in Welsh.][user:Hi]"


def test_a_template_that_has_a_place_for_a_message_gets_it_there(render):
    assert render(FIRST_ONLY, WELSH, HI) == "[developer:Answer in Welsh.][user:Hi]"
    assert render(SKIPS, HI, BRIEF) == "[user:Hi][system:Be brief.]"
    assert render(template("true"), said("critic", "No")) == "[critic:No]"


@pytest.mark.parametrize("source", [FIRST_ONLY, RAISES], ids=["skips", "raises"])
def test_late_instructions_move_to_the_start(render, source):
    assert render(source, HI, BRIEF, HI) == "[system:Be brief.][user:Hi][user:Hi]"
    assert render(source, BRIEF, WELSH, HI) == "[system:Be brief.\n\nAnswer in Welsh.][user:Hi]"


@pytest.mark.parametrize(
    ("source", "messages", "says"),
    [
        (SKIPS, [HI, said("function", "42")], "role 'function' that begins '42'"),
        (SKIPS, [HI, said("User", "Hi")], "role 'User'"),  # Its text is in the prompt, but from another.
        (template(SPOKEN), [WELSH, HI], "begins 'Answer in Welsh.'"),
        (template("m.role != 'tool'"), [HI, CALLING, said("tool", "42")], "role 'tool'"),
        (template("not loop.first"), [said("user", "First"), *[HI] * 11], "begins 'First'"),
        (template("not m.tool_calls"), [HI, CALLING], "a call of 'f'"),
    ],
    ids=range(6),
)
def test_a_message_that_the_template_would_skip_is_refused(render, source, messages, says):
    with pytest.raises(InputError, match=f"has no place for .*{says}"):
        render(source, *messages)


def test_a_template_may_change_or_shorten_a_text(render):
    source = template("true", body="{{ m.content.split('</think>')[-1] | trim | upper | tojson }}")
    assert render(source, HI, said("assistant", "<think>a</think> b")) == '[user:"HI"][assistant:"B"]'
    assert render(SKIPS, HI, said("assistant", "He"), continue_final_message=True) == "[user:Hi][assistant:He"
    assert render(SKIPS, HI, said("critic", " ")) == "[user:Hi]"


def test_calls_are_text_where_the_template_shows_none(render):
    right = '[user:Hi][assistant:<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>]'
    assert render(SKIPS, HI, CALLING) == right
    assert render(SKIPS, HI, said("assistant", None, function_call=CALL)) == right


@pytest.mark.parametrize("arguments", ["c.function.arguments | tojson", "'' + c.function.arguments"])
def test_arguments_are_an_object_or_text_as_the_template_needs(render, arguments):
    calls = "{% for c in m.tool_calls %}{{ " + arguments + " }}{% else %}{{ m.content }}{% endfor %}"
    beside = CALLING | {"content": "One moment."}
    assert render(template("true", body=calls), HI, beside) == '[user:Hi][assistant:{"a": "é"}]'


@pytest.mark.parametrize("broken", ['{"a": "cut o', "[1]", "null", "", None, 3, "[" * 100_000], ids=range(7))
def test_a_broken_call_in_the_history_has_no_arguments(render, broken):
    calling = said("assistant", None, tool_calls=[{"id": "1", "function": CALL | {"arguments": broken}}])
    assert '{"name": "f", "arguments": {}}' in render(SKIPS, HI, calling, said("tool", "Bad JSON."))


def test_half_a_surrogate_pair_in_a_call_does_not_reach_the_tokenizer(render):
    function = CALL | {"arguments": r'{"a": "\ud83d \ud83d\ude00"}'}
    assert '{"a": "? 😀"}' in render(SKIPS, HI, said("assistant", None, tool_calls=[function]))


def test_calls_get_a_message_each_where_the_template_allows_only_one(render):
    body = (
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at once.') }}{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    )
    calling = said("assistant", "So:", tool_calls=[CALL, {"name": "g"}])
    assert render(template("true", body=body), HI, calling) == (
        '[user:Hi][assistant:So:{"name": "f", "arguments": {"a": "é"}}]'
        '[assistant:{"name": "g", "arguments": {}}]'
    )


@pytest.mark.parametrize(
    ("source", "warnings"),
    [
        (SKIPS, 1),
        (SKIPS + "{{ messages[0].tools }}{{ messages[0]['tools'] }}{{ builtin_tools }}", 1),
        ("{{tools | tojson}}" + SKIPS, 0),
    ],
    ids=range(3),
)
def test_a_template_that_ignores_tools_gets_one_warning(render, caplog, source, warnings):
    warn_if_tools_are_hidden.cache_clear()
    render(source, HI)
    assert not caplog.text
    for _ in range(3):
        render(source, HI, tools=[{"type": "function", "function": {"name": "f"}}])
    assert caplog.text.count("never shows tools") == warnings


def test_a_refusal_is_what_the_assistant_said(render):
    assert render(SKIPS, HI, said("assistant", None, refusal="No.")) == "[user:Hi][assistant:No.]"
