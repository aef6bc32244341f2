"""Reading photos ahead of the model, in threads or in processes."""

import gc
import math
import mmap
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from operator import length_hint

import numpy as np
import torch
from PIL import Image

from mlcls.photos import Framed, Photo, Preprocessing

# A photo's pixels or, where there are none, the photo as the caller knows it and the reason.
Reading = Framed | tuple[Photo, OSError]
_Result = Callable[[], list[Framed | OSError]]

# From so many photos on, processes earn the time that they take to start.
LONG = 400
_MOST_WORKERS = 32


def read_ahead(
    photos: Iterable[Photo],
    preprocessing: Preprocessing,
    workers: int | None,
    batch_size: int,
    on_gpu: bool,
) -> Generator[Reading, None, None]:
    """Each photo's reading, in order. Its pixels are valid until the next one is asked for."""
    expected, remaining = length_hint(photos), iter(photos)
    if workers == 0 or (workers is None and expected == 1):
        yield from (_reading(photo, _frame(preprocessing, photo)) for photo in remaining)
        return
    count = workers or usable_cores()
    threads = partial(_Threads, preprocessing, count, batch_size)
    if workers is None and expected < LONG:
        # Where the length is not known, the first photos show whether it is long.
        most = LONG if on_gpu else math.inf
        if (yield from _in_order(remaining, threads, most)) < most:
            return
    if (workers or on_gpu) and _can_fork():
        processes = partial(_Processes, preprocessing, count, batch_size, expected)
        yield from _in_order(remaining, processes)
    else:
        yield from _in_order(remaining, threads)


def usable_cores() -> int:
    """This process's share, since `torchrun` starts several on one machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(1, share), _MOST_WORKERS)


def _can_fork() -> bool:
    """Any other way to start a process would run an unguarded script again.

    A server's threads would each fork a set of their own, and a daemon may have no children.
    """
    is_main = threading.current_thread() is threading.main_thread()
    return sys.platform == "linux" and is_main and not multiprocessing.current_process().daemon


def _in_order(
    photos: Iterator[Photo], start: "Callable[[], _Threads | _Processes]", most: float = math.inf
) -> Generator[Reading, None, int]:
    """The readings of at `most` so many photos. It returns how many there were."""
    waiting, files = deque[tuple[list[Photo], _Result]](), list[Photo]()
    taken = given = 0

    def submit() -> None:
        if files:
            waiting.append((files.copy(), pool.submit(files.copy())))
            files.clear()

    def oldest() -> list[Reading]:
        group, result = waiting.popleft()
        return [*map(_reading, group, result())]

    with closing(start()) as pool:
        for photo in photos:
            taken += 1
            if isinstance(photo, str | os.PathLike | bytes):
                files.append(photo)
                if len(files) >= pool.chunk(taken):
                    submit()
            else:  # Now, since a generator may close or overwrite it once it moves on.
                submit()
                framed = _frame(pool.preprocessing, photo)
                waiting.append(([photo if isinstance(framed, OSError) else ""], [framed].copy))
            while taken - given > pool.ahead:
                yield from (readings := oldest())
                given += len(readings)
            if taken >= most:
                break
        submit()
        while waiting:
            yield from oldest()
    return taken


def _frame(preprocessing: Preprocessing, photo: Photo) -> Framed | OSError:
    try:
        return preprocessing.frame(photo)
    except OSError as error:
        return error


def _reading(photo: Photo, result: Framed | OSError) -> Reading:
    return (photo, result) if isinstance(result, OSError) else result


class _Threads:
    """They start at no cost, but share Python's lock with the thread that feeds the model."""

    def __init__(self, preprocessing: Preprocessing, count: int, batch_size: int) -> None:
        self.preprocessing, self.ahead = preprocessing, max(batch_size, count)
        self._pool = ThreadPoolExecutor(count)

    def chunk(self, taken: int) -> int:
        return 1

    def submit(self, files: list[Photo]) -> _Result:
        return self._pool.submit(list, map(partial(_frame, self.preprocessing), files)).result

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class _Processes:
    """Forked workers that write pixels into a ring of slots, which they share with this process.

    A `DataLoader` would make new shared memory for each batch, which is slower, and would take it
    from `/dev/shm`, of which a container has 64 MB by default.
    """

    def __init__(
        self, preprocessing: Preprocessing, count: int, batch_size: int, expected: int
    ) -> None:
        self.preprocessing, self._count, self._expected = preprocessing, count, expected
        sizes = [math.prod(shape) for shape in preprocessing.shapes]
        self._chunk = min(max(1, 3_000_000 // sum(sizes)), 16)
        self.ahead = max(batch_size, 3 * count * self._chunk)
        self._slots, self._next = self.ahead + self._chunk, 0
        self._ring = [
            np.frombuffer(mmap.mmap(-1, self._slots * size), np.uint8).reshape(-1, *shape)
            for size, shape in zip(sizes, preprocessing.shapes, strict=True)
        ]
        Image.init()  # Once, and not in each worker.
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, _start_worker, (preprocessing, self._ring))

    def chunk(self, taken: int) -> int:
        """Fewer photos a task towards the end of a list, so that the workers finish together."""
        left = self._expected - taken
        return self._chunk if left < 0 else min(self._chunk, 1 + left // (3 * self._count))

    def submit(self, files: list[Photo]) -> _Result:
        slots = [(self._next + n) % self._slots for n in range(len(files))]
        self._next += len(files)
        plain = [os.fspath(file) if isinstance(file, os.PathLike) else file for file in files]
        with _explaining_death():
            task = self._pool.submit(_read_into, slots, plain)

        def result() -> list[Framed | OSError]:
            with _explaining_death():
                return [*map(self._framed, slots, task.result())]

        return result

    def close(self) -> None:
        if sys.version_info < (3, 11, 5):  # It would wait forever to send a dead worker its task.
            vars(self._pool)["_call_queue"]._reader.close()
        self._pool.shutdown(cancel_futures=True)

    def _framed(self, slot: int, sizes: tuple | OSError) -> Framed | OSError:
        if isinstance(sizes, OSError):
            return sizes
        pixels, *enlarged = (torch.from_numpy(part[slot]) for part in self._ring)
        return Framed(pixels, sizes[0], sizes[1], *enlarged)


@contextmanager
def _explaining_death() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        raise RuntimeError(
            "a process that reads photos died, as when memory runs out or a decoder crashes; pass "
            "fewer workers, or workers=0 to read in this process"
        ) from error


# What a worker has inherited from its parent.
_inherited: tuple[Preprocessing, list[np.ndarray]]


def _start_worker(preprocessing: Preprocessing, ring: list[np.ndarray]) -> None:
    global _inherited
    _inherited = preprocessing, ring
    gc.freeze()  # The parent's garbage may hold CUDA tensors, which a child cannot free.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    bytes(2**24)  # Having freed so much at once, malloc keeps each photo's pages for the next.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _read_into(slots: list[int], files: list[Photo]) -> list[tuple | OSError]:
    (preprocessing, ring), results = _inherited, list[tuple | OSError]()
    for slot, file in zip(slots, files, strict=True):
        if isinstance(framed := _frame(preprocessing, file), OSError):
            results.append(framed)
            continue
        for part, pixels in zip(ring, framed.parts, strict=True):
            part[slot] = pixels.numpy()
        results.append((framed.size, framed.resized))
    return results
