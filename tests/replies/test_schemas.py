"""Simplifying schemas as generators write them. The jsonschema package is the oracle for what each allows."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from dialects import WRITTEN, Speaker, declare, parts

TEXT, WHOLE, FLAG, NULL = ({"type": kind} for kind in ("string", "integer", "boolean", "null"))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def allows(schema, value, **options):
    constraint = {"json": schema, **options}
    return Speaker().allows(json.dumps(value), prompt="</think>", tools=None, structured_outputs=constraint)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    name: str = ""


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    stock: dict[str, int] = {}
    folder: pydantic.DirectoryPath | None = None


PETS = [{"kind": "cat", "lives": 1}, {"kind": "dog", "name": "a"}, {"kind": "cat", "lives": "a"}, {}]
SAME = [{"a": 1, "b": 2}, {"a": 1, "b": "2"}]
FOLLOWED = {
    "a tagged union": (Home.model_json_schema(), [{"pet": pet} for pet in PETS]),
    "tags without types": (
        {"oneOf": [{"properties": {"k": {"const": tag}}} for tag in "ab"]},
        [{"k": "a"}, {"k": "c"}, {}, 1],
    ),
    "titled values": ({"oneOf": [{"const": n, "title": "a"} for n in range(100)]}, [99, 100]),
    "a described reference": (
        record(a={"allOf": [{"$ref": "#/$defs/n"}], "description": "A."}) | {"$defs": {"n": WHOLE}},
        [{"a": 1}, {"a": "1"}],
    ),
    "inheritance": (
        {
            "allOf": [{"$ref": "#/definitions/base"}, record(b=WHOLE)],
            "unevaluatedProperties": False,
            "definitions": {"base": record(a=WHOLE)},
        },
        [*SAME, {"a": 1}, {"a": 1, "b": 2, "c": 3}],
    ),
    "one property twice": (
        {"allOf": [record(a=WHOLE), record(a={"maximum": 3})]},
        [{"a": 3}, {"a": 4}, {"a": "a"}],
    ),
    "a closed part": (
        {"allOf": [record(a=WHOLE) | {"additionalProperties": False}, {"properties": {"b": WHOLE}}]},
        [{"a": 1}, {"a": 1, "b": 2}],
    ),
    "items in two parts": (
        {"allOf": [{"type": "array", "prefixItems": [{"type": "number"}]}, {"items": WHOLE}]},
        [[1], [1.5]],
    ),
    "recursion": (
        {"$ref": "#/$defs/n", "$defs": {"n": record(a={"oneOf": [{"$ref": "#/$defs/n"}, NULL]})}},
        [{"a": {"a": None}}, {"a": {"a": 1}}],
    ),
    "zod's optional": (record(a={"anyOf": [{"not": {}}, WHOLE]}), [{"a": 1}, {"a": None}]),
    "a reference into anyOf": (
        record(a={"anyOf": [{"not": {}}, WHOLE]}, b={"$ref": "#/properties/a/anyOf/1"}),
        SAME,
    ),
    "a reference into oneOf": (
        record(a={"oneOf": [TEXT, WHOLE]}, b={"$ref": "#/properties/a/oneOf/1"}),
        SAME,
    ),
    "a reference into allOf": (record(a={"allOf": [WHOLE]}, b={"$ref": "#/properties/a/allOf/0"}), SAME),
    "a record": (
        {"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE},
        [{"a": 1}, {"a": "b"}],
    ),
    "a list with repeats": ({"type": "array", "items": WHOLE, "uniqueItems": False}, [[1, 1], ["a"]]),
    "a list too short for repeats": ({"type": "array", "maxItems": 1, "uniqueItems": True}, [[1], [1, 1]]),
    "empty keywords": (
        record(a=WHOLE) | {"dependencies": {}, "unevaluatedProperties": True, "if": {"required": ["a"]}},
        [{"a": 1, "b": 1}, {}],
    ),
    "a format of its own": (TEXT | {"format": "binary", "maxLength": 1}, ["a", "ab"]),
    "JavaScript's integers": (WHOLE | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}, [2**53 - 1, 2**53]),
    "int64": (WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1, "format": "int64"}, [-(2**62), 2**63]),
    "uint64 as a number": ({"type": "number", "minimum": 0, "maximum": 2**64 - 1}, [1.5, -1, 2**64]),
    "float32": ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [-1.5, "a"]),
    "properties named as keywords": (
        {"type": "object", "properties": {"title": TEXT, "format": WHOLE, "x-a": WHOLE}},
        [{"title": "a", "format": 1}, {"title": 1}, {"format": "a"}, {"x-a": "a"}],
    ),
    "values that look like schemas": ({"const": {"title": None}}, [{"title": None}, {}]),
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_a_response_follows_its_schema(case):
    schema, values = FOLLOWED[case]
    given, right = json.dumps(schema), list(map(jsonschema.Draft202012Validator(schema).is_valid, values))
    assert set(right) == {True, False}
    assert [allows(schema, value) for value in values] == right
    assert json.dumps(schema) == given


def test_openapis_and_geminis_spellings_are_understood():
    schema = {"type": "OBJECT", "properties": {"a": {"type": "INTEGER", "nullable": True, "enum": None}}}
    assert [allows(schema, {"a": value}) for value in (1, None, "1")] == [True, True, False]


def test_a_composed_object_is_closed_as_a_whole():
    schema, both = {"allOf": [record(a=WHOLE), record(b=WHOLE)]}, {"a": 1, "b": 2}
    assert allows(schema, both, disable_additional_properties=True)
    assert not allows(schema, both | {"c": 3}, disable_additional_properties=True)


def call(name, **texts):
    """A call of `f`, in a format whose values are bare text."""
    head, member, foot = {
        "qwen3_xml": (
            "<tool_call>\n<function=f>\n",
            "<parameter={0}>\n{1}\n</parameter>\n",
            "</function>\n</tool_call>",
        ),
        "minimax_m2": ('<invoke name="f">\n', '<parameter name="{0}">{1}</parameter>\n', "</invoke>"),
        "glm47": ("<tool_call>f", "<arg_key>{0}</arg_key><arg_value>{1}</arg_value>", "</tool_call>"),
        "minimax_m3": ('~<invoke name="f">', "~<{0}>{1}~</{0}>", "~</invoke>"),
    }[name]
    text = head + "".join(member.format(*pair) for pair in texts.items()) + foot
    return WRITTEN[name].block(text.replace("~", "]<]minimax[>["))


ID = {"$defs": {"id": TEXT}}
TYPED = {
    "allOf": (record(a={"allOf": [TEXT]}), "12", "12"),
    "a reference with a sibling": (record(a={"$ref": "#/$defs/id", "maxLength": 5}) | ID, "12", "12"),
    "a reference by place": (
        {"properties": {"b": TEXT, "a": {"$ref": "#/properties/b"}}},
        "true",
        "true",
    ),
    "nested options": (record(a={"anyOf": [{"anyOf": [{"$ref": "#/$defs/id"}, FLAG]}, NULL]}) | ID, "1", "1"),
    "a reference at the top": ({"$ref": "#/$defs/f", "$defs": {"f": record(a=TEXT)}}, "12", "12"),
    "allOf at the top": ({"allOf": [record(a=TEXT), {"properties": {"b": WHOLE}}]}, "12", "12"),
    "oneOf at the top": ({"oneOf": [record(b=WHOLE), record(a=TEXT)]}, "12", "12"),
    "a number or text": (record(a={"type": ["string", "integer"]}), "12", 12),
    "no integer, so text": (record(a={"type": ["string", "integer"]}), "1.5", "1.5"),
    "a flag or text": (record(a={"anyOf": [TEXT, FLAG]}), "False", False),
    "listed text that looks like a number": (record(a={"enum": ["1", 2]}), "1", "1"),
    "text or null": (record(a={"type": ["string", "null"]}), "None", None),
    "text alone": (record(a=TEXT), "null", "null"),
    "parameters that may be null": (record(a=TEXT) | {"type": ["object", "null"]}, "12", "12"),
}


@pytest.mark.parametrize("name", ["qwen3_xml", "minimax_m2", "minimax_m3", "glm47"])
def test_a_bare_argument_has_its_schemas_type(name):
    speaker, found = Speaker(name), {}
    for case, (schema, text, value) in TYPED.items():
        jsonschema.validate({"a": value}, schema)
        [made] = speaker.say(call(name, a=text), tools=declare({"f": schema})).tool_calls
        found[case] = made.arguments
    assert found == {case: json.dumps({"a": value}) for case, (_, _, value) in TYPED.items()}


def test_the_items_of_a_tuple_have_their_own_types():
    tools = declare({"f": record(a={"type": "array", "prefixItems": [TEXT, WHOLE]})})
    done = Speaker("minimax_m3").say(call("minimax_m3", a="~<item>1~</item>~<item>1~</item>"), tools=tools)
    assert parts(done)[2] == [("f", {"a": ["1", 1]})]


@pytest.mark.parametrize("name", ["qwen3_xml", "minimax_m2", "minimax_m3", "glm47"])
def test_a_forced_call_of_a_composed_schema_keeps_the_models_format(name):
    first = record(a={"allOf": [{"$ref": "#/$defs/id"}], "deprecated": True, "format": "slug"})
    schema = {"allOf": [first, record(b=WHOLE | {"nullable": True})], "x-order": 1} | ID
    speaker, options = Speaker(name), {"tools": declare({"f": schema}), "choice": "required"}
    assert speaker.allows(good := call(name, a="1", b="2"), **options)
    assert parts(speaker.say(good, **options))[2] == [("f", {"a": "1", "b": 2})]
    assert not any(speaker.allows(bad, **options) for bad in (call(name, a="1"), call(name, a="1", b="x")))


@pytest.mark.parametrize(
    "schema",
    [
        FLAG,
        {"anyOf": [FLAG, NULL]},
        {"type": ["integer", "null"]},
        {"const": True},
        WHOLE,
        {"enum": [0, 1]},
        {},
    ],
    ids=str,
)
def test_a_forced_qwen_call_may_spell_a_value_as_its_template_does(schema):
    speaker, options = Speaker("qwen3_xml"), {"tools": declare({"f": record(a=schema)}), "choice": "required"}
    for value in True, False, None:
        for word in str(value), json.dumps(value):
            fits, reply = jsonschema.Draft202012Validator(schema).is_valid(value), call("qwen3_xml", a=word)
            assert speaker.allows(reply, **options) == fits, word
            if fits:
                assert speaker.say(reply, **options).tool_calls[0].arguments == json.dumps({"a": value})
