"""Keeps plans for the input shapes that have been seen lately, within a budget of bytes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from .ir.expr import Shape
from .ir.program import Program
from .ir.sizes import SizeTrace, concrete
from .ir.speed import without_collections
from .lowering import PlanOptions
from .plan import Plan, Workspace

T = TypeVar("T")
Shapes = tuple[Shape, ...]
Record = Callable[[Program, Shapes], Any]
"""Records a program for inputs of these shapes. It returns notes on it, which may hold sizes."""

SPARE_BYTES = {True: 4 << 20, False: 256 << 20}
"""By whether the back end binds sizes, in which case a dropped plan is quick to make again.

The budget is this, plus the templates of one program, plus the plans of three passes.
"""

# About what Python needs for one operation with its expressions, and for one launch's arguments.
_OP_BYTES, _LAUNCH_BYTES = 16 << 10, 2 << 10
_MAX_TEMPLATES = 16
# A template's trace grows with each new way to lower an operation. Past this it starts again.
_MAX_NODES_FOR_EACH_OP = 1000


@dataclass(frozen=True)
class _Template:
    """A program with symbolic sizes. It serves all sizes at which its guards hold."""

    trace: SizeTrace
    serves: Callable[[Sequence[int]], bool]
    plan: Plan
    notes: Any


@dataclass
class _Family:
    """What is known of one program at inputs of the same ranks."""

    shapes: Shapes  # the first
    varying: list[tuple[int, int]] = field(default_factory=list)  # the input and the axis
    templates: list[_Template] = field(default_factory=list)


class PlanCache(Generic[T]):
    """A program's first plan has plain sizes, which are quicker to record.

    Once other shapes come, it is recorded with symbols for the sizes that have changed, if the
    back end takes those. Further shapes then only bind their sizes.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self.bytes = 0
        self._added = self._most_added = self._most_in_templates = self._spare = 0

    def get(self, key: Hashable, shapes: Shapes) -> T | None:
        if (entry := self._entries.get((key, shapes))) is None:
            return None
        self._entries.move_to_end((key, shapes))
        return cast(T, entry[0])

    @without_collections()
    def add(
        self,
        key: Hashable,
        shapes: Shapes,
        record: Record,
        wrap: Callable[[Plan, Any], T],
        workspace: Workspace,
        options: PlanOptions,
    ) -> T:
        """Make the plan of the program `key` for `shapes`.

        `wrap` gets it and its notes, with plain sizes, and returns what is kept.
        """
        family_key = key, "ranks", *map(len, shapes)
        family, family_bytes = self._entries.get(family_key, (_Family(shapes), 0))
        if (shapes == family.shapes and not family.varying) or not workspace.backend.binds_sizes:
            notes = record(program := Program(), shapes)
            plan = Plan(program, workspace, options)
            size = _OP_BYTES * len(plan.ops)
        else:
            if not family.varying:  # Its packed weights would be a second copy.
                self._put((key, family.shapes), None, 0)
            plan, notes = _bound(family, shapes, record, workspace, options)
            size = _LAUNCH_BYTES * len(plan.ops)
            family_bytes = sum(
                _OP_BYTES * len(each.plan.ops) + each.plan.constant_bytes
                for each in family.templates
            )
        self._put(family_key, family, family_bytes)
        self._spare = SPARE_BYTES[workspace.backend.binds_sizes]
        self._most_in_templates = max(self._most_in_templates, family_bytes)
        self._added += size + plan.constant_bytes
        entry = wrap(plan, notes)
        self._put((key, shapes), entry, size + plan.constant_bytes)
        return entry

    def trim(self) -> None:
        """Call this after a pass. It drops what has gone unused the longest."""
        if self._added:
            self._most_added, self._added = max(self._most_added, self._added), 0
            while self.bytes > self._spare + self._most_in_templates + 3 * self._most_added:
                self.bytes -= self._entries.popitem(last=False)[1][1]

    def _put(self, key: Hashable, value: T | _Family | None, size: int) -> None:
        _, old_size = self._entries.pop(key, (None, 0))
        if value is not None:
            self._entries[key] = value, size
        self.bytes += size - old_size


def _bound(
    family: _Family,
    shapes: Shapes,
    record: Record,
    workspace: Workspace,
    options: PlanOptions,
) -> tuple[Plan, Any]:
    if new := set(_changed_axes(family.shapes, shapes)).difference(family.varying):
        family.varying = sorted({*family.varying, *new})
        family.templates.clear()
    sizes = [shapes[number][axis] for number, axis in family.varying]
    for template in list(family.templates):
        if len(template.trace.values) > _MAX_NODES_FOR_EACH_OP * (len(template.plan.ops) + 10):
            family.templates.remove(template)
            continue
        if template.serves(sizes):
            family.templates.sort(key=lambda each: each is not template)
            template.trace.bind(sizes)
            return Plan(template.plan, workspace), concrete(template.notes)

    trace, symbolic = SizeTrace(), [list(shape) for shape in shapes]
    for (number, axis), size in zip(family.varying, sizes, strict=True):
        symbolic[number][axis] = trace.input(size)
    with trace.guarding() as expected:
        notes = record(program := Program(trace), tuple(map(tuple, symbolic)))
        plan = Plan(program, workspace, options)
    family.templates.insert(0, _Template(trace, trace.test_for(expected), plan, notes))
    del family.templates[_MAX_TEMPLATES:]
    return plan, concrete(notes)


def _changed_axes(old: Sequence[Shape], new: Sequence[Shape]) -> list[tuple[int, int]]:
    """The spatial axes of an image count as changed together, since the others soon follow."""
    changed = []
    for number, (before, now) in enumerate(zip(old, new, strict=True)):
        for axis in range(len(now)):
            if before[axis] != now[axis] or (axis >= 2 and before[2:] != now[2:]):
                changed.append((number, axis))
    return changed
