"""Reads LMDB's file without LMDB, which trusts what it maps and can die of a signal.

This is only as much of the format as it takes to check a file before it is opened, and to get
rows out of one that is damaged. Fields have the machine's own size and byte order.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from struct import Struct
from struct import error as StructError
from typing import BinaryIO, NamedTuple

from durable_actors.model.errors import StoreDamaged

_MAGIC = 0xBEEFC0DE
_PAGE = Struct("@NHHHH")  # number, padding, flags, end of the node offsets, start of the nodes
_TREE = "IHHNNNNN"  # page size or padding, flags, depth, four counts, root
_META = Struct(f"@IIPN{_TREE}{_TREE}NN")
_TREE_RECORD = Struct(f"@{_TREE}")
_NODE = Struct("@IHH")  # the value's size or a child's page, flags, the key's size
_NUMBER, _OFFSET = Struct("@N"), Struct("@H")
_BRANCH, _LEAF = 1, 2
_BIG_VALUE = 1
_NO_PAGE = 2 ** (8 * _NUMBER.size) - 1
_PAGE_SIZES = [2**power for power in range(12, 16)]


class MetaPage(NamedTuple):
    page_size: int
    free_root: int
    root: int
    last_page: int
    transaction: int

    @property
    def size(self) -> int:
        return (self.last_page + 1) * self.page_size


class _Node(NamedTuple):
    size: int
    flags: int
    key: bytes
    body: bytes


def _nodes(page: bytes, number: int) -> tuple[bool, list[_Node], bool]:
    """Whether a page is a branch, those of its nodes that can be read, and whether that is all."""
    nodes: list[_Node] = []
    is_branch, used = False, 0
    try:
        own, _, flags, end, start = _PAGE.unpack_from(page)
        if own != number or flags not in (_BRANCH, _LEAF) or end > start:
            return False, [], False
        is_branch = flags == _BRANCH
        for (offset,) in _OFFSET.iter_unpack(page[_PAGE.size : end]):
            size, node_flags, key_size = _NODE.unpack_from(page, offset)
            body = offset + _NODE.size + key_size
            length = 0 if is_branch else _NUMBER.size if node_flags & _BIG_VALUE else size
            key = page[offset + _NODE.size : body]
            nodes.append(_Node(size, node_flags, key, page[body : body + length]))
            used += (_NODE.size + key_size + length + 1) & ~1
    except StructError:
        return is_branch, nodes, False
    # LMDB leaves no gap between nodes, so a gap is a node that the header no longer counts.
    return is_branch, nodes, start + used == len(page)


class Pages:
    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        first = self._meta_at(0)
        second = next((m for size in _PAGE_SIZES if (m := self._meta_at(size))), None)
        #: Those of the last two transactions that can be read, newest first.
        self.metas = sorted(filter(None, (first, second)), key=lambda meta: -meta.transaction)
        self.size = os.fstat(self._descriptor).st_size
        if not self.metas:
            raise StoreDamaged(f"{file.name} is not an LMDB file, or its beginning is damaged")

    def _meta_at(self, offset: int) -> MetaPage | None:
        data = os.pread(self._descriptor, _META.size, offset + _PAGE.size)
        if len(data) < _META.size:
            return None
        fields = _META.unpack(data)
        meta = MetaPage(fields[4], fields[11], *fields[-3:])
        is_sound = fields[0] == _MAGIC and meta.page_size in _PAGE_SIZES
        return meta if is_sound and offset in (0, meta.page_size) else None

    def rows(
        self,
        meta: MetaPage,
        root: int,
        on_loss: Callable[[str], None],
        start: bytes = b"",
        on_disorder: Callable[[str], None] = lambda problem: None,
    ) -> Iterator[tuple[bytes, bytes]]:
        """Whatever can be reached in a tree, in order from `start` on.

        `on_loss` hears of each part that cannot, and `on_disorder` of each that a search may miss.
        """
        # Each page waits with the keys that its parent puts before and after it.
        waiting: list[tuple[int, bytes, bytes | None]] = [(root, b"", None)] * (root != _NO_PAGE)
        seen = set[int]()
        while waiting:
            number, low, high = waiting.pop()
            page = self._read(number * meta.page_size, meta.page_size)
            is_branch, nodes, is_whole = _nodes(page if number not in seen else b"", number)
            seen.add(number)
            if not is_whole:
                on_loss(f"page {number} of the file is damaged or cut off")
            # The first key of a branch is not used.
            keys = [low, *(node.key for node in nodes[is_branch:])]
            if keys != sorted(keys) or (high is not None and keys[-1] >= high):
                on_disorder(f"page {number} is filed under a wrong key")
            if is_branch:
                children = zip(nodes, keys, [*keys[1:], high], strict=False)
                for node, first, after in reversed(list(children)):
                    if after is None or after > start or not start:
                        waiting.append((node.size | node.flags << 32, first, after))
            else:
                yield from ((n.key, self._value(meta, n)) for n in nodes if n.key >= start)

    def _value(self, meta: MetaPage, node: _Node) -> bytes:
        if not node.flags & _BIG_VALUE:
            return node.body
        where = int.from_bytes(node.body, sys.byteorder) * meta.page_size
        header = self._read(where, _PAGE.size)
        # The header of a large value ends with its number of pages, which bounds a damaged size.
        room = int.from_bytes(header[-4:], sys.byteorder) * meta.page_size
        return self._read(where + _PAGE.size, node.size) if node.size <= room else b""

    def misfiled(
        self, meta: MetaPage, number: int, low: bytes = b"", high: bytes | None = None
    ) -> Iterator[int]:
        """The leaves that a search would miss, in a tree of well-formed pages."""
        if number == _NO_PAGE:
            return
        page = self._read(number * meta.page_size, meta.page_size)
        _, _, flags, end, _ = _PAGE.unpack_from(page)
        places = range(_PAGE.size, end, _OFFSET.size)
        keys, children = [], []
        for place in places if flags == _BRANCH else (*places[:1], *places[-1:]):
            (offset,) = _OFFSET.unpack_from(page, place)
            size, node_flags, key_size = _NODE.unpack_from(page, offset)
            keys.append(page[offset + _NODE.size : offset + _NODE.size + key_size])
            children.append(size | node_flags << 32)
        if flags == _BRANCH:
            for child, start, stop in zip(
                children, [low, *keys[1:]], [*keys[1:], high], strict=True
            ):
                yield from self.misfiled(meta, child, start, stop)
        elif keys and (keys[0] < low or (high is not None and keys[-1] >= high)):
            yield number

    def sample(
        self, meta: MetaPage, root: int, most: int
    ) -> Iterator[tuple[bytes, bytes, float, float]]:
        """The rows of at most so many leaves, but without their large values.

        After its key and value, each has the room that it takes, and how many rows it stands for.
        """
        level, weight, seen = [root] * (root != _NO_PAGE), 1.0, set[int]()
        while level:
            if (stride := len(level) / most) > 1:
                level, weight = [level[int(n * stride)] for n in range(most)], weight * stride
            numbers, level = [number for number in level if number not in seen], []
            seen.update(numbers)
            for number in numbers:
                page = self._read(number * meta.page_size, meta.page_size)
                is_branch, nodes, _ = _nodes(page, number)
                if is_branch:
                    level += (node.size | node.flags << 32 for node in nodes)
                    continue
                filled = sum(_NODE.size + len(node.key) + len(node.body) for node in nodes)
                for node in nodes:
                    pages = (_NODE.size + len(node.key) + len(node.body)) / filled
                    if node.flags & _BIG_VALUE:
                        pages += -(-(node.size + _PAGE.size) // meta.page_size)
                    yield node.key, node.body, pages * meta.page_size, weight

    def freed_since(self, meta: MetaPage, transaction: int) -> int:
        """How many bytes this transaction and the later ones have put on the free list."""
        waiting, pages = [meta.free_root] * (meta.free_root != _NO_PAGE), 0
        seen = set[int]()
        while waiting:
            number = waiting.pop()
            page = self._read(number * meta.page_size, meta.page_size)
            is_branch, nodes, _ = _nodes(page if number not in seen else b"", number)
            seen.add(number)
            for node in reversed(nodes):
                is_recent = int.from_bytes(node.key, sys.byteorder) >= transaction
                if is_branch:
                    waiting.append(node.size | node.flags << 32)
                elif is_recent:
                    pages += node.size // _NUMBER.size - 1  # a count, and the pages' numbers
                if not is_recent:
                    break
        return pages * meta.page_size

    def disown_after(self, transaction: int) -> None:
        """Erase the header of the next transaction, which failed. The file must be writable.

        LMDB leaves its roots under the number before, which is just what one flipped bit in a good
        header looks like. So that place gets a copy of the good header instead.
        """
        size = self.metas[0].page_size
        good, failed = (_PAGE.size + size * (n % 2) for n in (transaction, transaction + 1))
        header = os.pread(self._descriptor, _META.size - _NUMBER.size, good)
        os.pwrite(self._descriptor, header + _NUMBER.pack(transaction - 1), failed)
        os.fsync(self._descriptor)

    def own_after(self, transaction: int) -> None:
        """Give the other header the number of the next transaction. The file must be writable."""
        start = _PAGE.size + self.metas[0].page_size * ((transaction + 1) % 2)
        os.pwrite(
            self._descriptor, _NUMBER.pack(transaction + 1), start + _META.size - _NUMBER.size
        )
        os.fsync(self._descriptor)

    def count_pages(self, meta: MetaPage) -> int:
        """Those of a header's trees and free list, and the two headers. That should be all."""
        at = _PAGE.size + meta.page_size * (meta.transaction % 2)
        fields = _META.unpack(os.pread(self._descriptor, _META.size, at))
        trees = [fields[4:12], fields[12:20]]
        for name, row in self.rows(meta, meta.root, on_loss=lambda problem: None):
            if name in (b"data", b"keys", b"journal") and len(row) == _TREE_RECORD.size:
                trees.append(_TREE_RECORD.unpack(row))
        free = self.freed_since(meta, 0) // meta.page_size
        return 2 + free + sum(sum(tree[3:6]) for tree in trees)

    def _read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._descriptor, size, offset) if offset + size <= self.size else b""
        except OSError:  # a bad block
            return b""

    @staticmethod
    def root_of(tree_record: bytes) -> int | None:
        return (
            _TREE_RECORD.unpack(tree_record)[-1] if len(tree_record) == _TREE_RECORD.size else None
        )
