"""Which fields of a message were written out."""

from typing import Any

from google.protobuf.message import Message


def given_fields(message: Message) -> dict[str, Any]:
    """By name, in the order of their numbers. A repeated field counts if it has an entry."""
    return {field.name: value for field, value in message.ListFields()}
