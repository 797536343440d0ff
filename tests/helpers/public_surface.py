"""Describing specjax's public surface, and recording that of release fe71c01 in `public_surface.yaml`.

To record it, run this file with that release's code on the path:

    git worktree add ../release fe71c01
    PYTHONPATH=../release:../release/convert:../release/serving python tests/helpers/public_surface.py
"""

import functools
import inspect
import itertools
import typing
from pathlib import Path
from unittest import mock

import typer
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

import specjax
import specjax_serving
from specjax import cli, config
from specjax_serving.grpc_api.listener import GrpcListener
from specjax_serving.http_api.app import build_app
from specjax_serving.settings import ServerConfig
from specjax_serving.v1 import inference_pb2

RECORD = Path(__file__).with_suffix(".yaml")
HEADER = """\
# The public surface of release fe71c01, as public_surface.py recorded it. Do not edit it by hand.
# Each word is one fact. An argument is [POSITION:]NAME[:TYPE][=DEFAULT], and is required without a default.
"""


def exported():
    """Each exported name, and each public method and property of an exported class."""
    for package in (specjax, specjax_serving):
        for name in package.__all__:
            value = getattr(package, name)
            yield f"{package.__name__}.{name}", value
            for base in value.__mro__[::-1] if inspect.isclass(value) else ():
                for key, member in vars(base).items() if base.__module__.startswith("specjax") else ():
                    is_public = not key.startswith("_") or key in ("__enter__", "__exit__")
                    if is_public and (inspect.isroutine(member) or isinstance(member, property)):
                        yield f"{package.__name__}.{name}.{key}", getattr(value, key)


def arguments(function):
    """A function's or a constructor's arguments. Those of a dataclass or of settings are also its fields."""
    is_error = inspect.isclass(function) and issubclass(function, Exception)
    parameters = inspect.signature(function.__init__ if is_error else function).parameters
    for position, each in enumerate(each for name, each in parameters.items() if name != "self"):
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield {
            each.POSITIONAL_ONLY: f"{position}:/{default}",
            each.POSITIONAL_OR_KEYWORD: f"{position}:{each.name}{default}",
            each.VAR_POSITIONAL: "*args",
            each.KEYWORD_ONLY: f"{each.name}{default}",
            each.VAR_KEYWORD: "**kwargs",
        }[each.kind]


def fields(settings):
    for name, field in settings.model_fields.items():
        yield name if field.is_required() else f"{name}={field.get_default(call_default_factory=True)!r}"


@functools.cache
def commands():
    return typer.main.get_command(cli.app).commands


def type_name(hint):
    """The name of a type, without the None of an optional one."""
    if type(None) in typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    return str(hint) if typing.get_origin(hint) else hint.__name__


def flags(command):
    """A command's arguments and flags, under each of their spellings."""
    hints = typing.get_type_hints(inspect.unwrap(command.callback))
    positional = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        kind = type_name(hints[each.name])
        default = "" if each.required else f"={each.default}"
        if each in positional:
            yield f"{positional.index(each)}:{each.metavar}:{kind}{default}"
        else:
            names = *each.opts, *each.secondary_opts, *([f"${each.envvar}"] if each.envvar else [])
            yield from (f"{name}:{kind}{default}" for name in names)


def grpc_methods(service):
    """The methods that the server registers and implements, by service."""
    with mock.patch("grpc.aio.server") as server:
        GrpcListener(service)
    for call in server.return_value.add_registered_method_handlers.call_args_list:
        name, handlers = call.args
        kinds = "unary_unary", "unary_stream", "stream_unary", "stream_stream"
        found = ((method, kind, getattr(handlers[method], kind)) for method in handlers for kind in kinds)
        # A method that the server only refuses is handled by a plain function.
        yield name, [f"{method}:{kind}" for method, kind, handler in found if inspect.ismethod(handler)]


def proto_types(scope, prefix=""):
    """The messages and enums in a proto file or in a message, with their fields and values."""
    for enum in scope.enum_type:
        yield prefix + enum.name, [f"{value.number}:{value.name}" for value in enum.value]
    for message in scope.nested_type if prefix else scope.message_type:
        yield prefix + message.name, [proto_field(message, field) for field in message.field]
        yield from proto_types(message, f"{prefix}{message.name}.")


def proto_field(message, field):
    kind = field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == field.LABEL_REPEATED:
        kind = f"repeated({kind})"
    elif field.proto3_optional:
        kind = f"optional({kind})"
    elif field.HasField("oneof_index"):
        kind = f"oneof_{message.oneof_decl[field.oneof_index].name}({kind})"
    return f"{field.number}:{field.name}:{kind}"


def proto():
    file = FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)
    entries = dict(proto_types(file))
    for service in file.service:
        entries[service.name] = [f"{rpc.name}:{rpc.input_type}->{rpc.output_type}" for rpc in service.method]
    return {name: [x.replace(f".{file.package}.", "") for x in facts] for name, facts in entries.items()}


def describe():
    """The surface of the specjax that is imported: for each section, each name's list of facts."""
    names, service = dict(exported()), mock.Mock(config=ServerConfig(port=0))
    settings = config.EngineConfig, config.SpeculativeConfig, config.TrainingConfig, ServerConfig
    routes = {}
    for route in build_app(service).routes:
        routes.setdefault(route.path, []).extend(sorted(route.methods))
    sections = {
        "arguments": {
            name: arguments(value)
            for name, value in names.items()
            if callable(value) and not typing.is_typeddict(value)  # A TypedDict has no signature.
        },
        "properties": {name: [] for name, value in names.items() if isinstance(value, property)},
        "error bases": {
            name: [base.__name__ for base in value.__mro__[1:-2]]
            for name, value in names.items()
            if inspect.isclass(value) and issubclass(value, Exception)
        },
        "settings": {model.__name__: fields(model) for model in settings},
        "commands": {name: flags(command) for name, command in commands().items()},
        "http routes": routes,
        "grpc methods": dict(grpc_methods(service)),
        "proto": proto(),
    }
    return {
        section: {name: [fact.replace(" ", "") for fact in facts] for name, facts in entries.items()}
        for section, entries in sections.items()
    }


def serve_accepts(flag):
    """Whether `specjax serve` takes FLAG or FLAG=VALUE as separate words, and finds the model after them."""
    try:
        return commands()["serve"].make_context("serve", [*flag.split("="), "M"]).params["model"] == "M"
    except Exception:  # The class of a usage error differs between releases of Typer.
        return False


def vllm_flags_of_release():
    """The flags that `serve` takes without declaring them. This reads the private tables of fe71c01."""
    from specjax.cli import vllm_flags as tables

    def names(pattern):
        return pattern.pattern.removeprefix("(no-)?(").removesuffix(")").replace(".+", "any").split("|")

    switches = names(tables._IDLE_SWITCHES)
    return {
        "ignored switches": [f"--{name}" for name in switches] + ["--no-async-scheduling"],
        "ignored options": [f"--{name}=1" for name in names(tables._IDLE_OPTIONS)],
        "harmless values": [f"--{name}={x}" for name, values in tables._NEUTRAL.items() for x in values],
        "short forms": [flag if name in switches else f"{flag}=1" for flag, name in tables._SHORT.items()],
        "sizes": [f"--{name}={size}" for name in sorted(tables._COUNTS) for size in ("8k", "1.3G")],
        "others": ["-O3", "--max-model-len=auto", "--max_num_seqs=1", "-sc.method=mtp"],
    }


def read_record():
    sections = yaml.safe_load(RECORD.read_text())
    return {section: {k: v.split() for k, v in entries.items()} for section, entries in sections.items()}


if __name__ == "__main__":
    surface = describe() | {"vllm flags": vllm_flags_of_release()}
    for flag in itertools.chain(*surface["vllm flags"].values()):
        assert serve_accepts(flag), flag
    words = {section: {k: " ".join(v) for k, v in entries.items()} for section, entries in surface.items()}
    RECORD.write_text(HEADER + yaml.safe_dump(words, sort_keys=False, width=90))
