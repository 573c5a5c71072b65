"""A prototxt as OpenCV sees it: its inputs, and its layers with their names and numbers."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from cupresso.engine.net.deploy import Deployment
from cupresso.layers.core.registry import layer_types
from cupresso.protos.outline import outline
from cupresso.protos.prototxt import parse_net

# What OpenCV's importer calls these types.
_TYPE_NAMES = {"ConvolutionDepthwise": "Convolution", "Resample": "Resize"}


@dataclass(frozen=True)
class Pin:
    """One output of a layer, by the layer's number. Number 0 holds the net's inputs."""

    layer: int
    output: int


@dataclass(frozen=True)
class Entry:
    """One of OpenCV's layers."""

    name: str
    type: str
    position: int | None  # among the deployment's layers, if it is one of them
    ports: slice  # which of that layer's bottoms and tops are its own
    inputs: tuple[Pin, ...]


class Description:
    """`entries` is indexed by OpenCV's layer numbers."""

    def __init__(
        self, text: str, name: str, custom_types: Collection[str], checkout: Path | None = None
    ) -> None:
        self.name, self.custom_types = name, set(custom_types)
        self._text, self._checkout = text, checkout
        self.warnings: list[str] = []
        source = parse_net(text, name, layer_types(), custom_types, checkout, self.warnings.append)
        self.deployment = Deployment(source)
        self.input_names = list(self.deployment.inputs)
        if len(self.input_names) > 1 and None in self.deployment.inputs.values():
            # Reading has dropped each `input` that has no shape, and their order with them.
            order = [x.value.strip("\"'") for x in outline(text).children if x.name == "input"]
            self.input_names.sort(key=lambda x: order.index(x) if x in order else len(order))
        self.entries = [Entry("_input", "", None, slice(None), ())]
        self.numbers = {"_input": 0}
        self.aliases = {name: Pin(0, n) for n, name in enumerate(self.deployment.inputs)}
        self._repetitions = Counter[str]()
        own_names: dict[str, Pin] = {}
        for position, spec in enumerate(self.deployment.layers):
            inputs = tuple(self.aliases[bottom] for bottom in spec.bottom if bottom in self.aliases)
            kind, first = _TYPE_NAMES.get(spec.type, spec.type), len(self.entries)
            if spec.type == "Convolution" and len(spec.top) == len(inputs):
                # OpenCV makes a layer of each top, and names it after that top.
                for n, top in enumerate(spec.top):
                    self._add(top, kind, position, slice(n, n + 1), inputs[n : n + 1])
                    self.aliases[top] = Pin(first + n, 0)
                own_names.setdefault(spec.name, Pin(first, 0))
            else:
                self._add(spec.name, kind, position, slice(None), inputs)
                self.aliases |= {top: Pin(first, n) for n, top in enumerate(spec.top)}
        # Besides OpenCV's names, those of the blobs and of the convolutions themselves work.
        self.aliases |= own_names
        self.own_names = {name: pin.layer for name, pin in own_names.items()}

    def with_custom_types(self, custom_types: Collection[str]) -> "Description":
        """Read the text again, since a custom layer gets its fields as they are written."""
        other = Description(self._text, self.name, custom_types, self._checkout)
        for entry in self.entries[len(other.entries) :]:
            other.add_output(entry.name, entry.inputs[0])
        return other

    def add_output(self, name: str, pin: Pin) -> int:
        """Append an Identity layer that reads `pin`, and return its number."""
        self._add(name, "Identity", None, slice(None), (pin,))
        return len(self.entries) - 1

    def outputs(self, number: int) -> int:
        """Return how many outputs a layer has."""
        entry = self.entries[number]
        if entry.position is None:
            return len(entry.inputs or self.deployment.inputs)
        return len(self.deployment.layers[entry.position].top[entry.ports] or entry.inputs)

    def unconnected(self) -> list[int]:
        """Return the numbers of the layers that no other reads from."""
        read = {pin.layer for entry in self.entries for pin in entry.inputs}
        return [number for number in range(1, len(self.entries)) if number not in read]

    def dot(self) -> str:
        """Return the layers and their connections in Graphviz's language."""
        lines = []
        for number, entry in enumerate(self.entries):
            label = f"{entry.name}\n{entry.type}".replace("\\", "\\\\").replace('"', '\\"')
            lines.append(f'{number} [label="{label.strip()}" shape=box]'.replace("\n", "\\n"))
            lines += [f"{pin.layer} -> {number}" for pin in entry.inputs]
        return "digraph G {\n" + "".join(f"\t{line}\n" for line in lines) + "}\n"

    def _add(
        self, name: str, kind: str, position: int | None, ports: slice, inputs: tuple[Pin, ...]
    ) -> None:
        unique = name
        while unique in self.numbers:
            self._repetitions[name] += 1
            unique = f"{name}_{self._repetitions[name]}"
        self.numbers[unique] = len(self.entries)
        self.entries.append(Entry(unique, kind, position, ports, inputs))
