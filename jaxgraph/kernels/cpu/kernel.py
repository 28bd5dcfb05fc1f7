"""A kernel under construction: a task function with its buffers, scratch and expressions."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr, Name, Table
from jaxgraph.kernels.cpu.expr.rules import RULES
from jaxgraph.kernels.cpu.expr.view import View, offset_along
from jaxgraph.kernels.cpu.runtime.calls import KernelCall
from jaxgraph.kernels.cpu.runtime.code import Code
from jaxgraph.kernels.cpu.runtime.jit import UNOPTIMISED
from jaxgraph.kernels.cpu.runtime.memory import KEPT_SCRATCH
from jaxgraph.kernels.cpu.runtime.sizes import OpenSizes
from jaxgraph.kernels.cpu.sharing import affordable_threads
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.indices import may_exceed_one, round_up, unravel
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrFunction, IrValue, Variable, module
from jaxgraph.kernels.cpu.vector.pointer import LINE, Pointer
from jaxgraph.kernels.scope import Scope
from jaxgraph.kernels.step import Step

_MAX_SCRATCH = 1 << 30  # for each thread
_MAX_INSTRUCTIONS = 100_000  # LLVM takes several seconds over this many
_MAX_ELEMENTS = 2**31 - 1  # each lane's own offset has 32 bits
_ELEMENTS = {"float": "float", "int": "i32", "uint": "i32", "bool": "i1"}  # in registers

Known = Mapping[Expr | Name, IrValue]  # placeholders by name, and nodes that are computed already


@dataclass(frozen=True)
class Lanes:
    """The axis along which a vector runs. If `aligned`, it starts at a multiple of its size."""

    axis: int
    count: Count = None
    aligned: bool = True


class KernelBuilder(IrFunction):
    def __init__(self, target: Target, scope: Scope, outputs: Sequence[Tensor]) -> None:
        super().__init__(target.unit, "task", ["ptr", "ptr", "i64"])
        self._buffers, self._scratch, self._task = self.parameters
        self.target, self._scope, self._outputs = target, scope, tuple(outputs)
        self._pointers: dict[Hashable, Pointer] = {}
        self._chosen: dict[Tensor | Table, Pointer] = {}
        self._overwritten: dict[int, Tensor] = {}  # by the id of an input, the output in its place
        self._slots: list[Tensor] = []
        self._slot_numbers: dict[int, int] = {}  # by tensor id
        self._globals: list[str] = []
        self._scratch_bytes = self._scratch_end = LINE
        self._part = ExitStack()
        self._first_task = self._task_count = 0
        self._cycles = 0.0
        self._streamed: set[Tensor | Table] = set()
        self._notes_content = False
        self.size = OpenSizes(self)
        for tensor in outputs:
            self.buffer(tensor)

    def open_sizes(self) -> None:
        """If the graph has open axes, `size` gives values of the run from here on."""
        self.size.is_on = self._scope.graph.is_open

    def buffer(self, source: Tensor | Table) -> Pointer:
        if source in self._chosen:
            return self._chosen[source]
        key = source.id if isinstance(source, Tensor) else source
        if key not in self._pointers:
            if isinstance(source, Table):
                base = IrValue(self, "ptr", f"@table{len(self._globals)}")
                data = "\\" + source.data.hex("\\")
                array = f'[{len(source.data)} x i8] c"{data}"'
                self._globals.append(f"{base.name} = private constant {array}, align {LINE}")
            else:
                slot = f"getelementptr ptr, {self._buffers}, i64 {len(self._slots)}"
                base = self.emit("ptr", f"load ptr, {self.emit('ptr', slot, True)}", at_entry=True)
                # An s64 tensor is read as its words, but passed as the graph has it.
                self._slots.append(self._scope.graph.tensors.get(source.id, source))
                self._slot_numbers[source.id] = len(self._slots) - 1
            is_input = isinstance(source, Table) or len(self._slots) > len(self._outputs)
            is_fixed = is_input and key not in self._overwritten
            self._pointers[key] = Pointer(base, source.dtype, readonly=is_fixed)
        return self._pointers[key]

    def choose_buffer(self, stand_in: Tensor, tensors: Sequence[Tensor], which: Index) -> None:
        """From here on, `stand_in` means the one of `tensors` that `which` names at run time."""
        readonly = min(self.buffer(tensor).readonly for tensor in tensors)
        slots = np.array([self._slot_numbers[tensor.id] for tensor in tensors], np.int32)
        slot = (self.buffer(Table(DType.s32, slots.tobytes())) + which).load_scalar()
        address = self.emit("ptr", f"getelementptr ptr, {self._buffers}, {slot}")
        base = self.emit("ptr", f"load ptr, {address}")
        self._chosen[stand_in] = Pointer(base, stand_in.dtype, readonly=readonly)

    def update_in_place(self, roots: Sequence[Expr]) -> None:
        """Let outputs have their donors' buffers, where each element is read only to replace it.

        Call it first. `roots` are all of the kernel's stores, and each is evaluated once.
        """
        readers: dict[int, list[tuple[Expr, View | None]]] = defaultdict(list)
        for root in roots:
            for x in root.nodes():
                leaf = x.args[0] if x.op == "displaced" else x
                if leaf.op == "load" and isinstance(leaf.source, Tensor):
                    readers[leaf.source.id].append((root, x.view))
        for root in roots:
            for store in (x for x in root.nodes() if x.op == "store"):
                output, donor = store.destination, self._scope.donors.get(store.destination.id)
                if donor is None or self._scope.graph.tensors[donor].dtype != output.dtype:
                    continue
                if readers[donor] == [(root, store.place.view)]:
                    self._overwritten.setdefault(donor, output)

    def overwrite(self, donor: Tensor, output: Tensor) -> None:
        """`output` starts as `donor`, in the same buffer. The kernel must not read `donor`."""
        self._overwritten[donor.id] = output
        self.buffer(donor)

    def scratch(self, dtype: DType, elements: int) -> Pointer:
        """Memory of this thread's own, on a cache line, with a vector's slack at its end."""
        start = self._scratch_end
        self._scratch_end += round_up(elements * dtype.bits // 8, LINE) + LINE
        self._scratch_bytes = max(self._scratch_bytes, self._scratch_end)
        address = f"getelementptr i8, {self._scratch}, {self.lift(self.size(start))}"
        return Pointer(self.emit("ptr", address, at_entry=True), dtype)

    def is_stale(self, content: Index) -> IrValue:
        """False if this thread's last task in this launch left the same `content` in scratch."""
        self._notes_content = True
        content += self._first_task  # each part numbers its contents below its count of tasks
        stale = self.emit("i64", f"load i64, {self._scratch}").differs(content)
        self.do(f"store {self.lift(content)}, {self._scratch}")
        return stale

    def prefetch(self, expr: Expr, index: Sequence[Index], writes: bool = False) -> None:
        """Draw in the line at `index` of each buffer that is too large to have stayed in L2."""
        for x in expr.nodes():
            if not (x.view and (x.op == "load" or (writes and x.op == "place"))):
                continue
            if x.view.elements * x.source.dtype.bits // 8 > self.target.budgets.resident:
                (self.buffer(x.source) + x.view.offset(index)).prefetch()

    def stream_if_large(self, exprs: Sequence[Expr]) -> None:
        """Let stores bypass the caches, if the kernel's own traffic would push them out anyway."""
        nodes = [x for expr in exprs for x in expr.nodes()]
        read, written = ({x.source for x in nodes if x.op == op} for op in ("load", "place"))
        traffic = sum(x.nbytes for x in read | written if isinstance(x, Tensor))
        # Short ragged rows would mix both kinds of store in each page, which is slower than either.
        rows = (expr.shape[-1] for expr in exprs)
        is_even = all(n % self.lanes == 0 or n > 64 * self.lanes for n in rows)
        is_large = traffic > self.target.budgets.streaming
        self._streamed = (
            written - read - {*self._overwritten.values()} if is_large and is_even else set()
        )

    def evaluate(
        self,
        expr: Expr,
        index: Sequence[Index],
        lanes: Lanes,
        given: Known | None = None,
    ) -> IrValue:
        """One vector of `expr`. `given` has the placeholders by name, and any known nodes."""
        return self.evaluate_together(expr, [(index, lanes, given or {})])[0]

    def evaluate_together(
        self, expr: Expr, vectors: Sequence[tuple[Sequence[Index], Lanes, Known]]
    ) -> list[IrValue]:
        """Several, a node at a time, so that a long chain's latency hides behind the others."""
        tables = [dict(given) for _, _, given in vectors]
        for x in expr.nodes(vectors[0][2], whole=("choose", "displaced")):
            for (index, lanes, _), values in zip(vectors, tables, strict=True):
                if x not in values and x.op != "place":
                    values[x] = self._value(x, index, lanes, values)
        return [values[expr] for values in tables]

    def _value(self, x: Expr, index: Sequence[Index], lanes: Lanes, known: Known) -> IrValue:
        if x.op == "placeholder":
            return known[x.name]
        if x.op == "literal":
            return self._repeated(x.number, x)
        if x.op == "choose":
            return self._choose(x, index, lanes, known)
        if x.op == "displaced":
            return self._read_displaced(x, index, lanes, known)
        if x.op == "store":
            self._write(x.place, index, lanes, known[x.args[0]])
            return known[x.args[0]]
        if x.view is None:
            payload = () if x.payload is None else (x.payload,)
            return RULES[x.args[-1].kind][x.op](*(known[a] for a in x.args), *payload)
        return self._read(x, index, lanes)

    def _repeated(self, number: float, like: Expr) -> IrValue:
        return self.lift(number, f"<{self.lanes} x {_ELEMENTS[like.kind]}>")

    def _choose(self, x: Expr, index: Sequence[Index], lanes: Lanes, given: Known) -> IrValue:
        which, no, yes = x.args
        condition = self.evaluate(which, index, lanes, given)
        result = Variable(self._repeated(0, x))
        for taken, value in ((~condition, no), (condition, yes)):
            with self.when(self.any(taken)):
                own = self.evaluate(value, index, lanes, given)
                result.value = own if value is no else self.select(taken, own, result.value)
        return result.value

    def _read_displaced(
        self, x: Expr, index: Sequence[Index], lanes: Lanes, given: Known
    ) -> IrValue:
        (leaf, offset), whole = x.args, self.lanes * lanes.aligned
        shifts, view = self.evaluate(offset, index, lanes, given), leaf.leaf_view
        if all(each.stride(lanes.axis, whole) == 0 for each in offset.views()):
            return self._read(leaf, index, lanes, self.first(shifts).cast("sext", "i64"))
        start, offsets = self._offsets(view, index, lanes, view.stride(lanes.axis, whole))
        return (self._addressable(leaf) + start).gather(offsets + shifts, lanes.count)

    def _read(self, leaf: Expr, index: Sequence[Index], lanes: Lanes, shift: Index = 0) -> IrValue:
        view = leaf.leaf_view
        stride = view.stride(lanes.axis, self.lanes * lanes.aligned)
        if leaf.op == "iota":
            start, offsets = self._offsets(view, index, lanes, stride)
            return offsets + self.counting(start, 0)
        pointer = self._addressable(leaf) + shift
        if stride == 0 or (stride is None and lanes.count == 1):
            # A dead vector may lie past the end, where even one element must not be read.
            offset = view.offset(index)
            if lanes.count is not None and view.varies(lanes.axis):
                offset = self.select(self.lift(lanes.count) > 0, offset, -shift)
            return (pointer + offset).splat()
        is_fixed = isinstance(shift, int) and not view.overhangs
        whole_bytes = pointer.dtype.bits > 4 or (
            is_fixed
            and lanes.aligned
            and view.start % 2 == 0
            and sum(step % 2 for _, step in view.runs) == 1
        )
        if stride == 1 and whole_bytes:
            return (pointer + view.offset(index)).load(lanes.count)
        if pointer.dtype.bits > 4 and (pieces := self._pieces(view, index, lanes)):
            head, tail = ((pointer + at).load(stop, first) for at, first, stop in pieces)
            return self.select(self.mask(pieces[1][1]), head, tail)
        near = view.near_offsets(lanes.axis, self.lanes, lanes.aligned)
        if near and pointer.dtype.bits > 4:
            return (pointer + view.offset(index)).load_near(near, lanes.count)
        start, offsets = self._offsets(view, index, lanes, stride)
        return (pointer + start).gather(offsets, lanes.count)

    def _write(self, place: Expr, index: Sequence[Index], lanes: Lanes, value: IrValue) -> None:
        pointer = self._addressable(place)
        if (stride := place.leaf_view.stride(lanes.axis, self.lanes * lanes.aligned)) == 1:
            streaming = place.source in self._streamed
            (pointer + place.leaf_view.offset(index)).store(value, lanes.count, streaming)
        elif pieces := self._pieces(place.leaf_view, index, lanes):
            for at, first, stop in pieces:
                (pointer + at).store(value, stop, first=first)
        else:
            start, offsets = self._offsets(place.leaf_view, index, lanes, stride)
            (pointer + start).scatter(offsets, value, lanes.count)

    def _pieces(
        self, view: View, index: Sequence[Index], lanes: Lanes
    ) -> list[tuple[Index, Index, Index]]:
        """If a vector meets two contiguous runs at most: each one's offset and lanes."""
        size, stride = (view.axes[lanes.axis] or [(1, 0)])[-1]
        if stride != 1 or size < self.lanes:
            return []
        count, beyond = self.lanes if lanes.count is None else lanes.count, list(index)
        head = self.min(size - index[lanes.axis] % size, self.lanes)
        beyond[lanes.axis] += head
        return [
            (view.offset(index), 0, self.min(head, count)),
            (view.offset(beyond) - head, head, count),
        ]

    def _addressable(self, leaf: Expr) -> Pointer:
        source = leaf.source
        if isinstance(source, Tensor) and source.size > _MAX_ELEMENTS:
            raise Declined(f"tensor {source.id} has {source.size} elements")
        pointer = self.buffer(source)
        return replace(pointer, size=source.size) if leaf.leaf_view.overhangs else pointer

    def _offsets(
        self, view: View, index: Sequence[Index], lanes: Lanes, stride: int | None
    ) -> tuple[Index, IrValue]:
        """A common offset, and each lane's own."""
        if stride is not None:
            return view.offset(index), self.counting(0, stride)
        others = list(index)
        others[lanes.axis] = 0
        along = offset_along(view.axes[lanes.axis], self.counting(index[lanes.axis]))
        return view.offset(others), self.lift(along, self.integers)

    def tasks(self, *shape: Index, cycles: float) -> list[Index]:
        """Start a part of the kernel with a grid of tasks, and give this task's place in it.

        `cycles` estimates the part's whole work, to choose how many threads share it.
        """
        self._end_part(is_last=False)
        self._first_task = self._task_count
        self._cycles += cycles
        self._task_count += math.prod(map(self.size.number, shape))
        self._scratch_end = LINE
        self._streamed, self._notes_content = set(), False
        self._part.enter_context(self.when(self._task < self.size(self._task_count)))
        places = unravel(self._task - self._first_task, shape)
        return [at if may_exceed_one(size) else 0 for at, size in zip(places, shape, strict=True)]

    def _end_part(self, is_last: bool) -> None:
        if self._task_count:
            is_alone = is_last and not self._first_task
            if not (self._notes_content or is_alone):  # it may overwrite what another part noted
                self.do(f"store i64 -1, {self._scratch}")
            self.leave()
        self._part.close()

    def finish(self, ops: Sequence[Op], family: str) -> Step:
        self._end_part(is_last=True)
        tensor_bytes = sum(t.nbytes for t in self._slots)
        in_proportion = KEPT_SCRATCH + 4 * tensor_bytes
        if self._scratch_bytes > min(in_proportion, _MAX_SCRATCH):
            raise Declined(f"each thread would need {self._scratch_bytes >> 20} MB of scratch")
        if len(self._body) > _MAX_INSTRUCTIONS:
            raise Declined("its code would take too long to compile")
        tasks = self._task_count
        most = affordable_threads(self.target, self._scratch_bytes, tensor_bytes)
        threads = (
            max(1, min(most, tasks, int(self._cycles / work)))
            for work in (self.target.costs.waiting_thread_work, self.target.costs.thread_work)
        )
        text = module([self], "\n".join([*self._globals, *self.size.definitions]))
        outputs, inputs = self._outputs, tuple(self._slots[len(self._outputs) :])
        is_packing = all(t.id not in self._scope.graph.tensors for t in outputs)
        if is_packing and inputs and all(t.id in self._scope.slight for t in inputs):
            text = UNOPTIMISED + text
        code = Code.of(text, self.target, tasks, self._scratch_bytes, *threads, data=self.size.data)
        reads, writes = ([self._scope.order(t) for t in side] for side in (inputs, outputs))
        aliases = {
            n: outputs.index(self._overwritten[t.id])
            for n, t in enumerate(inputs)
            if t.id in self._overwritten
        }
        lower = KernelCall(code, outputs, reads, writes, aliases)
        impl = f"jit_{self.target.name}_{family}"
        key = repr((code.key, reads, writes, [t.type for t in outputs]))
        return Step(tuple(ops), inputs, outputs, lower, key, impl, code)
