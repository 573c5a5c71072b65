"""Which fields of a message were written out."""

from typing import Any

from google.protobuf.message import Message


def given_fields(message: Message) -> dict[str, Any]:
    """Return the set fields by name, in field order. An empty repeated field is not set."""
    return {field.name: value for field, value in message.ListFields()}
