"""The base of the library's immutable pytrees."""

from typing import Any, ClassVar, Self

import jax


class Frozen:
    """A pytree whose attributes are set once.

    The attributes named in `_dynamic` are its children. The others are static, so they must be
    hashable, and `jit` compiles again when one differs.
    """

    _dynamic: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or isinstance(getattr(type(self), name, None), property):
            raise AttributeError(
                f"{type(self).__name__} is immutable. Build a new one to change {name}."
            )
        vars(self)[name] = value

    def _with(self, **changes: Any) -> Self:
        """A copy in which some attributes differ."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def _flatten(self) -> tuple[list[Any], Any]:
        static = dict(vars(self))
        children = [static.pop(name) for name in self._dynamic]
        return children, tuple(static.items())

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        self = object.__new__(cls)
        vars(self).update(static)
        vars(self).update(zip(cls._dynamic, children, strict=True))
        return self
