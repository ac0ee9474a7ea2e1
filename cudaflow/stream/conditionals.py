"""`if_`, `else_`, `while_` and `switch`: blocks that capture the bodies of conditional nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import CaptureError, CudaflowError
from ..graph.conditions import Condition, add_conditional, check_condition
from ..graph.foreign_operands import retain_foreign_operands
from ..graph.nodes import ConditionalNode
from ..graph.state import check_label
from ..graph.tree import Slot
from ..interrupts import protected_block
from ..operations.builtin import check_condition_value, set_condition_launch
from ..operations.kernel import BoundKernel
from ..operations.params import ConditionalKind
from ..resources.memory import MemoryLike, as_region
from ..values import integer
from . import libraries
from .recording import Recording, recording_of

if TYPE_CHECKING:
    from .stream import Stream

type Driver = MemoryLike | Condition


@contextlib.contextmanager
def _all_or_nothing(recording: Recording) -> Iterator[None]:
    """Half a conditional is worse than none: a loop without its last node would never end."""
    try:
        yield
    except BaseException as error:
        recording.flaw = recording.flaw or f"a conditional block in it raised {error!r}"
        raise


def _add_node(
    stream: Stream, kind: ConditionalKind, driver: Driver, bodies: int, label: str | None
) -> tuple[Slot, BoundKernel | None]:
    """Continue the stream with a conditional node, after the kernel that sets its condition."""
    lane = stream._open()
    recording: Recording = recording_of(lane, f"A conditional block ({kind})")
    state, cases = recording.state, bodies if kind == "switch" else 0
    with recording.tree.lock:
        recording.check_suspendable(lane)
        check_label(label)
        state.check_kind("conditional")
        if isinstance(driver, Condition):
            check_condition(state, driver)
        else:
            region = as_region(driver, lane.device)
            check_condition_value(region, cases, lane.device)
        with _all_or_nothing(recording):
            if isinstance(driver, Condition):
                condition, setter = driver, None
            else:
                condition = Condition(state, 0, True, None)
                condition._is_a_blocks = True
                setter = set_condition_launch(condition, region, cases, lane.device)
                recording.take(lane, setter, None)
            slot = recording.insert(
                lane, lambda after: add_conditional(state, kind, condition, bodies, after, label)
            )
    return slot, setter


@contextlib.contextmanager
def _body(
    stream: Stream, slot: Slot, index: int, last: BoundKernel | None = None
) -> Iterator[Stream]:
    """Capture one body. It uses the same native stream, so other libraries' work follows."""
    lane = stream._open()
    outer: Recording = recording_of(lane, "A conditional block")
    with _all_or_nothing(outer):
        with outer.tree.lock:
            outer.check_suspendable(lane)
            inner = Recording(outer.graph._nested(outer.state.inner[slot][index]), lane, outer.mode)
            inner.libraries = outer.libraries
            outer.suspend(lane)
        body = stream._alias(lane)
        try:
            with stream._paused(), libraries.in_body(lane, inner):
                lane.hand_over(inner)
                inner.begin({})
                yield body
                if last is not None:
                    inner.take(lane, last, None)
        except BaseException:
            with contextlib.suppress(CudaflowError):
                _leave(body, inner, outer)
            raise
        _leave(body, inner, outer)
        if flaw := inner.tree.damage or inner.flaw:
            raise CaptureError(f"The capture of the body failed: {flaw}.")
        with inner.graph._locked() as state:
            state.check_nodes(slots := state.refresh())
            retain_foreign_operands(state, slots)


def _leave(body: Stream, inner: Recording, outer: Recording) -> None:
    body.close()
    try:
        inner.end(outer)
    finally:
        outer.resume()


@protected_block
def if_block(stream: Stream, flag: Driver, label: str | None) -> Iterator[Stream]:
    # Two bodies, since a node cannot get another once it exists.
    slot, _ = _add_node(stream, "if", flag, 2, label)
    with _body(stream, slot, 0) as body:
        yield body
    recording_of(stream._open()).open_ifs.add(slot)


@protected_block
def else_block(stream: Stream) -> Iterator[Stream]:
    lane = stream._open()
    recording: Recording = recording_of(lane, "else_()")
    recording.check_suspendable(lane)
    before = list(recording.dependencies(lane))
    if len(before) != 1 or before[0] not in recording.open_ifs:
        raise CaptureError("else_() must directly follow an if_() block on the same stream.")
    recording.open_ifs.remove(before[0])
    with _body(stream, before[0], 1) as body:
        yield body


@protected_block
def while_block(stream: Stream, flag: Driver, label: str | None) -> Iterator[Stream]:
    slot, setter = _add_node(stream, "while", flag, 1, label)
    with _body(stream, slot, 0, last=setter) as body:
        yield body


@protected_block
def switch_block(stream: Stream, index: Driver, n: int, label: str | None) -> Iterator[Switch]:
    slot, _ = _add_node(stream, "switch", index, n, label)
    lane = stream._open()
    # The cases get a stream of their own, so that work between them cannot pass for theirs.
    with stream._alias(lane) as for_cases, stream._paused():
        yield Switch(for_cases, recording_of(lane).graph._node(slot), n)


class Switch:
    """The cases of a `stream.switch` block. One that is left out runs nothing."""

    def __init__(self, stream: Stream, node: ConditionalNode, n: int) -> None:
        self._stream, self._node, self._n = stream, node, n
        self._seen: set[int] = set()

    @property
    def node(self) -> ConditionalNode:
        return self._node

    @protected_block
    def case(self, index: int) -> Iterator[Stream]:
        """The block that runs when the value is `index`."""
        index = integer(index, "case", 0, self._n - 1)
        if self._stream.closed:
            raise CaptureError("The switch block has ended.")
        self._stream._open()
        if index in self._seen:
            raise ValueError(f"Case {index} has already been captured")
        self._seen.add(index)
        with _body(self._stream, self._node._slot, index) as body:
            yield body
