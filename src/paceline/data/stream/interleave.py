"""Joining the workers' copies of a stream into the one order that torch's loader gives.

After their `StartTask`s, the workers get `SEEK` until all have arrived at their saved positions, then nothing until it
is the saved turn, and then `READ` for ever. A worker whose stream has ended gives empty results.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from paceline.core.errors import DataWarning, warn
from paceline.data.batch_source import MicroBatch
from paceline.data.state import Position
from paceline.data.stream.worker_stream import READ, SEEK, ReadResult, SeekResult
from paceline.data.workers.pool import StartedWorkers
from paceline.data.workers.task import StartTask


class InterleavedWorkers:
    """A stream's batches: one from each worker in turn, until all have ended."""

    def __init__(self, start: Position, workers: StartedWorkers) -> None:
        self.position = start
        """After the batch that came last."""
        self.replayed = [0] * len(workers.start_tasks)
        """The samples that each worker has read on its way to its position."""
        self._arrived = [not task.position.count for task in workers.start_tasks]
        self._results = enumerate(workers.run(self._tasks(workers.start_tasks, start.turn)))

    @property
    def arrived(self) -> bool:
        """Whether all workers are at their positions."""
        return all(self._arrived)

    def seek(self) -> None:
        """Wait for one report from a worker that is on its way."""
        number, result = next(self._results)
        if isinstance(result, SeekResult):
            worker = number % len(self._arrived)
            self.replayed[worker] = result.replayed
            self._arrived[worker] = result.arrived
            if result.caveat:
                warn(result.caveat, DataWarning)

    def batches(self) -> Iterator[list[MicroBatch]]:
        """Each batch in its pieces, of which there are several under `split_batches`."""
        workers = list(self.position.worker_positions)
        while not all(worker.ended for worker in workers):
            number, result = next(self._results)
            if result is None or isinstance(result, SeekResult):
                continue
            read: ReadResult = result[1]
            workers[number % len(workers)] = read.position
            place = self.position.samples
            turn = (number + 1) % len(workers)
            self.position = self.position.moved(
                samples=place + read.samples, worker_positions=tuple(workers), turn=turn
            )
            if read.rows:
                yield [MicroBatch(piece, rows, place) for piece, rows in zip(result[0], read.rows, strict=True)]

    def _tasks(self, start_tasks: Sequence[StartTask], turn: int) -> Iterator[Any]:
        yield from start_tasks
        for number in count():
            if self.arrived and number % len(start_tasks) == turn:
                break
            yield None if self.arrived else SEEK
        while True:
            yield READ
