"""The steps of an epoch of a stream."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from paceline.core.errors import DataWarning, warn
from paceline.data import partition
from paceline.data.map_style.source import Answers
from paceline.data.spec import Layout
from paceline.data.state import Position, Step
from paceline.data.stream.worker_stream import READ, SEEK, Reading, Seeking
from paceline.data.workers.task import Begin
from paceline.loop.batch_info import BatchInfo, RowCounts


class Piece(NamedTuple):
    """One rank's batch."""

    batch: Any
    rows: int
    place: int


class Lanes:
    """A stream's batches in the order in which torch's loader gives them: each worker in turn, until it ends."""

    def __init__(self, start: Position, begins: Sequence[Begin], answers: Answers) -> None:
        self.position = start
        self.replayed = [0] * len(begins)
        self._arrived = [not begin.mark.count for begin in begins]
        self._answers = enumerate(answers(self._tickets(begins, start.turn)))

    @property
    def arrived(self) -> bool:
        return all(self._arrived)

    def seek(self) -> None:
        """Wait for one report from a lane that is on its way to its mark."""
        number, answer = next(self._answers)
        if isinstance(answer, Seeking):
            lane = number % len(self._arrived)
            self.replayed[lane], self._arrived[lane] = answer.replayed, answer.arrived
            if answer.caveat:
                warn(answer.caveat, DataWarning)

    def batches(self) -> Iterator[list[Piece]]:
        """Each batch in its pieces. `position` is the one after the batch that came last."""
        marks = list(self.position.marks)
        while not all(mark.ended for mark in marks):
            number, answer = next(self._answers)
            if answer is None or isinstance(answer, Seeking):
                continue
            reading: Reading = answer[1]
            marks[number % len(marks)] = reading.mark
            place, turn = self.position.samples, (number + 1) % len(marks)
            self.position = self.position.moved(samples=place + reading.samples, marks=tuple(marks), turn=turn)
            if reading.rows:
                yield [Piece(batch, rows, place) for batch, rows in zip(answer[0], reading.rows, strict=True)]

    def _tickets(self, begins: Sequence[Begin], turn: int) -> Iterator[Any]:
        yield from begins
        for number in count():
            if self.arrived and number % len(begins) == turn:
                break
            yield None if self.arrived else SEEK
        while True:
            yield READ


def dealt(layout: Layout, lanes: Lanes, dropped_batches: int) -> Iterator[Step]:
    """The steps, with the batches of all ranks."""
    batches = islice(lanes.batches(), 0 if lanes.position.samples else dropped_batches, None)
    # Any worker's last batch may be too short to be split among all ranks, and none can sit out a step in mid-epoch.
    even = layout.even or layout.split_batches

    def next_pieces() -> list[Piece]:
        pieces = [piece for batch in islice(batches, 1 if layout.split_batches else layout.ranks) for piece in batch]
        return [] if layout.drop_last and len(pieces) < layout.ranks else pieces

    pieces = next_pieces()
    while pieces:
        position = lanes.position
        following = next_pieces()
        own = [pieces[rank % len(pieces)] for rank in range(layout.ranks if even else len(pieces))]
        # Filling from this very step needs nothing that a resumed run has not read.
        shares: list[RowCounts | None] = [
            RowCounts(it.rows, it.rows * (rank < len(pieces))) for rank, it in enumerate(own)
        ]
        shares += [None] * (layout.ranks - len(own))
        last = not following or (not even and len(following) < layout.ranks)
        receipt = BatchInfo(tuple(shares), last, places=tuple(piece.place for piece in own))
        yield _step(own, receipt, position if following else lanes.position.moved(finished=True))
        pieces = following


def dealt_in_windows(layout: Layout, lanes: Lanes, dropped_batches: int) -> Iterator[Step]:
    """The same, where each update covers `layout.window` micro-batches whatever the number of ranks."""
    assert layout.window is not None
    before = lanes.position
    batches = (batch[0] for batch in islice(lanes.batches(), 0 if before.samples else dropped_batches, None))
    following = list(islice(batches, 1))
    while following:
        pieces = [*following, *islice(batches, layout.window - 1)]
        after = lanes.position
        following = list(islice(batches, 1))
        after = (after if following else lanes.position).moved(finished=not following, offset=0, late=False)
        for window in partition.lay_out_window(len(pieces), layout.ranks, before.late)[before.offset :]:
            own = [pieces[at or 0] for at in window.micro_batches]
            shares = [
                RowCounts(it.rows, 0 if at is None else it.rows)
                for it, at in zip(own, window.micro_batches, strict=True)
            ]
            receipt = BatchInfo(
                tuple(shares), window.closes and not following, False, tuple(it.place for it in own), window
            )
            yield _step(own, receipt, after if window.closes else before.moved(offset=window.step + 1))
        before = after


def _step(pieces: list[Piece], receipt: BatchInfo, position: Position) -> Step:
    return Step({rank: piece.batch for rank, piece in enumerate(pieces)}, receipt, position)
