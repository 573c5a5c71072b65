"""Reads the fields and enums of a .proto file. protoc would be a heavy dependency for this."""

import re
from dataclasses import dataclass, field

from ...protos.outline import STRING

_COMMENT_OR_STRING = re.compile(rf"({STRING})|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_STATEMENT = re.compile(rf"((?:{STRING}|[^;{{}}])*+)([;{{}}]|\Z)")
_FIELD = re.compile(r"(?:optional|required|repeated)?\s*([\w.]++)\s+(\w++)\s*=\s*\d")
_DEFAULT = re.compile(rf"\bdefault\s*=\s*({STRING}|[^\s,\]]+)")


@dataclass(frozen=True)
class Field:
    name: str
    type_name: str
    default: str | None  # as it is written


@dataclass
class Schema:
    """Both are keyed by full names without the package, such as PoolingParameter.PoolMethod."""

    messages: dict[str, list[Field]] = field(default_factory=dict)
    enums: dict[str, list[str]] = field(default_factory=dict)

    def resolve(self, type_name: str, message: str) -> str:
        """The full name of a type that is used in `message`. The innermost scope counts."""
        scopes, name = message.split("."), type_name.lstrip(".").removeprefix("caffe.")
        for depth in range(len(scopes), 0, -1):
            full_name = ".".join([*scopes[:depth], name])
            if full_name in self.messages or full_name in self.enums:
                return full_name
        return name


def parse_schema(text: str) -> Schema:
    schema, scopes = Schema(), [""]
    text = _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", text)
    for statement, end in _STATEMENT.findall(text):
        words, scope = statement.split(), scopes[-1]
        if end == "{":
            kind, name = words[-2:] if len(words) >= 2 else ("", "")
            full_name = f"{scope}.{name}".lstrip(".")
            if kind == "message":
                schema.messages[full_name] = []
            elif kind == "enum":
                schema.enums[full_name] = []
            scopes.append(full_name if kind in ("message", "enum") else scope)
        elif end == "}":
            scopes = scopes[:-1] or [""]
        elif "=" not in statement or words[0] == "option":
            continue
        elif scope in schema.enums:
            schema.enums[scope].append(statement.partition("=")[0].strip())
        elif scope in schema.messages and (match := _FIELD.match(statement.strip())):
            default = _DEFAULT.search(statement)
            schema.messages[scope].append(Field(match[2], match[1], default and default[1]))
    return schema
