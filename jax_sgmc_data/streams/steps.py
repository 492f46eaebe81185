"""The steps that take and give single items."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.streams.passes import SHUFFLE, Items, Pass, Step


@dataclasses.dataclass
class Map(Step):
    fn: Callable[[Any], Any]
    is_work = True

    def __call__(self, items: Items, run: Pass) -> Items:
        fn = self.fn
        for item in items:
            try:
                result = item if type(item) is Failure else fn(item)
            except Exception as error:
                result = Failure(error)
            yield result


@dataclasses.dataclass
class Filter(Step):
    fn: Callable[[Any], Any]
    is_work = True

    def __call__(self, items: Items, run: Pass) -> Items:
        for item in items:
            try:
                if type(item) is not Failure and not self.fn(item):
                    continue
            except Exception as error:
                item = Failure(error)
            yield item


@dataclasses.dataclass
class Take(Step):
    count: int

    def __call__(self, items: Items, run: Pass) -> Items:
        left = self.count
        for item in items if left else ():
            yield item
            left -= type(item) is not Failure
            if not left:
                return


@dataclasses.dataclass
class Skip(Step):
    count: int

    def __call__(self, items: Items, run: Pass) -> Items:
        left = self.count
        for item in items:
            if left and type(item) is not Failure:
                left -= 1
            else:
                yield item


@dataclasses.dataclass
class Shuffle(Step):
    buffer_size: int
    seed: int

    def __call__(self, items: Items, run: Pass) -> Items:
        rng = run.rng(SHUFFLE, self.seed)
        places = _places(rng, self.buffer_size)
        buffer: list[Any] = []
        for item in items:
            if type(item) is Failure:
                yield item
                continue
            buffer.append(item)
            if len(buffer) == self.buffer_size:
                place = next(places)
                buffer[place], buffer[-1] = buffer[-1], buffer[place]
                yield buffer.pop()
        rng.shuffle(buffer)
        while buffer:
            yield buffer.pop()


def _places(rng: np.random.Generator, size: int) -> Iterator[int]:
    while True:
        yield from rng.integers(size, size=1024).tolist()
