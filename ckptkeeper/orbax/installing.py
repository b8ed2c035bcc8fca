"""Putting the stand-ins in Orbax's place. It imports neither JAX nor Orbax, but waits for the program to.

Orbax's classes stay where they are, and only their constructors are wrapped: a new object changes its class to the
stand-in, which derives from Orbax's. So it does not matter how or when a program has imported or subclassed them.
"""

import atexit
import functools
import importlib.abc
import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from types import CodeType, ModuleType
from typing import Any, Self

from ckptkeeper.config.files import read_environment
from ckptkeeper.config.settings import Settings
from ckptkeeper.run.layout import MANIFEST
from ckptkeeper.storage import open_store

log = logging.getLogger("ckptkeeper")

_ORBAX = "orbax.checkpoint"
_V0_CLASSES = ("CheckpointManager", "Checkpointer", "AsyncCheckpointer", "PyTreeCheckpointer", "StandardCheckpointer")
_V1_FUNCTIONS = {
    **{name: name for name in ("save", "save_async", "save_checkpointables", "save_checkpointables_async")},
    **{name: name for name in ("load", "load_checkpointables", "metadata", "checkpointables_metadata")},
    "save_pytree": "save",
    "save_pytree_async": "save_async",
    "load_pytree": "load",
    "pytree_metadata": "metadata",
}

_current: list["Installation"] = []


def install(**settings: Any) -> "Installation":
    """Puts the stand-ins in Orbax's place, for the objects that this process makes from now on.

    It does not import JAX. It logs what it takes over, and warns at exit if that was nothing. A second call replaces
    the first.

    Args:
        **settings: Any `Keeper` setting. They also come from `CKPTKEEPER_*` environment variables; keywords win.

    Returns:
        The installation. Its `undo()`, or the end of a `with` block, gives Orbax its place back.

    Raises:
        ValueError: A setting is invalid.

    Example::

        ckptkeeper.orbax.install(host_budget="4GiB")
        trainer.main()
    """
    Settings.parse({name: value for name, value in (read_environment() | settings).items() if name != "on_save"})
    for earlier in list(_current):
        earlier.undo()
    return Installation(settings)


class Installation:
    """What `install` returns. Calling it is the same as `undo`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._pid = settings, os.getpid()
        self.taken_over: list[str] = []
        """The classes and functions of Orbax that the program has used, and a stand-in has served."""
        self._undoing = ExitStack()
        _current.append(self)
        self._undoing.callback(_current.remove, self)
        atexit.register(self._warn_if_idle)
        self._undoing.callback(atexit.unregister, self._warn_if_idle)
        if _ORBAX in sys.modules:
            self._wrap(sys.modules[_ORBAX])
        else:
            finder = _AfterImport(self._wrap)
            sys.meta_path.insert(0, finder)
            self._undoing.callback(sys.meta_path.remove, finder)

    def undo(self) -> None:
        """Gives Orbax its place back. The stand-ins that were made meanwhile stay what they are."""
        self._undoing.close()

    __call__ = undo

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _wrap(self, ocp: ModuleType) -> None:
        for name in _V0_CLASSES:
            self._wrap_class(getattr(ocp, name), name, functools.partial(_v0_stand_in, name))
        v1 = getattr(ocp, "v1", None)
        if v1 is not None and hasattr(v1, "training"):
            stand_in = functools.partial(_v1_stand_in, "Checkpointer")
            self._wrap_class(v1.training.Checkpointer, "v1.training.Checkpointer", stand_in)
            for name in _V1_FUNCTIONS.keys() & vars(v1).keys():
                self._wrap_function(v1, name)

    def _replace(self, owner: Any, name: str, wrapper: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(wrapper))
        self._undoing.callback(setattr, owner, name, original)

    def _wrap_function(self, v1: ModuleType, name: str) -> None:
        original = getattr(v1, name)

        def call(*args: Any, **keywords: Any) -> Any:
            stand_in = self in _current and not _is_called_by_orbax() and _v1_stand_in(_V1_FUNCTIONS[name])
            if not stand_in:
                return original(*args, **keywords)
            self._note(f"v1.{name}")
            return stand_in(*args, **self._settings | keywords)

        self._replace(v1, name, call)

    def _wrap_class(self, stock: Any, name: str, find_stand_in: Callable[[], Any]) -> None:
        original = stock.__init__

        def construct(made: Any, *args: Any, **keywords: Any) -> None:
            kind: Any = type(made)
            # Orbax's own code uses the private parts of its objects, and a stand-in calls its base class.
            is_left = _is_called_by_orbax() or any(base.__module__.startswith(__package__) for base in kind.__mro__)
            stand_in = None if is_left else find_stand_in()
            if stand_in is None:
                original(made, *args, **keywords)
                return
            from ckptkeeper.orbax.errors import CannotHonour
            from ckptkeeper.orbax.one_shot import warn_of_stock

            has_run = "directory" in inspect.signature(original).parameters
            directory = (args[0] if args else keywords.get("directory")) if has_run else None
            what = f"{name} for {directory}" if has_run else name
            attributes = dict(vars(made))
            try:
                private = _private_names_used(kind, stock, stand_in, counts_mentions=has_run)
                if private:
                    raise CannotHonour(f"Its subclass {kind.__name__} uses the private {', '.join(private)}.")
                made.__class__ = stand_in if kind is stock else _with_stand_in(kind, stand_in)
                stand_in.__init__(made, *args, **self._settings | keywords)
            except CannotHonour as reason:
                if has_run:
                    self._refuse_if_steps_are_at_stake(reason, directory)
                warn_of_stock(f"The {what}", str(reason))
                made.__class__, made.__dict__ = kind, attributes
                original(made, *args, **keywords)
            else:
                self._note(what)

        self._replace(stock, "__init__", construct)

    def _refuse_if_steps_are_at_stake(self, reason: Any, directory: Any) -> None:
        if reason.affects_retention:
            raise reason
        if (read_environment() | self._settings).get("keep") or open_store(directory).exists(MANIFEST):
            raise ValueError(
                f"{reason} Stock Orbax is not used instead, since it would ignore ckptkeeper's retention rules and "
                f"pins in {directory}."
            ) from None

    def _note(self, what: str) -> None:
        if what not in self.taken_over:
            self.taken_over.append(what)
            log.info("Took over Orbax's %s.", what)

    def _warn_if_idle(self) -> None:
        if not self.taken_over and self._pid == os.getpid():
            log.warning(
                "ckptkeeper took over nothing: this process used none of the parts of Orbax that it stands in for. "
                "If the program trains in a child process, start that one with `ckptkeeper run`."
            )


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function with Orbax's package, as soon as that has been imported."""

    def __init__(self, callback: Callable[[ModuleType], None]) -> None:
        self._callback, self._is_searching = callback, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _ORBAX or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            self._callback(module)

        spec.loader.exec_module = execute_and_call
        return spec


def _v0_stand_in(name: str) -> Any:
    return getattr(import_module(__package__), name)


def _v1_stand_in(name: str) -> Any:
    """None if this version of Orbax lacks what the stand-ins need."""
    from ckptkeeper.orbax.one_shot import warn_of_stock

    try:
        return getattr(import_module(f"{__package__}.v1"), name)
    except ImportError as error:
        warn_of_stock("The v1 API", f"This version of Orbax is not one that ckptkeeper knows: {error}")
        return None


def _is_called_by_orbax() -> bool:
    """Whether the caller's caller is in Orbax's package."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("orbax.")


@functools.cache
def _with_stand_in(subclass: type, stand_in: type) -> type:
    """A class in which the stand-in comes between a program's subclass and Orbax's class."""
    return type(subclass)(subclass.__name__, (subclass, stand_in), {"__module__": subclass.__module__})


def _private_names_used(subclass: type, stock: type, stand_in: type, counts_mentions: bool) -> list[str]:
    """The private names of Orbax's class, or of the stand-in, that a subclass overrides or mentions.

    A mention does no harm where the stand-in runs Orbax's constructor, and so has its attributes.
    """
    own = [base for base in subclass.__mro__ if base not in stock.__mro__]
    used = {name for base in own for name in (_names(base) if counts_mentions else vars(base))}
    shared = used & {name for base in stand_in.__mro__ for name in _names(base)} if used else set()
    return sorted(name for name in shared if name.startswith("_") and not name.startswith("__"))


def _names(kind: type) -> Iterator[str]:
    def in_code(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            yield from in_code(constant) if isinstance(constant, CodeType) else ()

    for name, member in vars(kind).items():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and function.__module__ != "typing":  # a protocol adds some to each subclass
            yield name
            yield from in_code(inspect.unwrap(function).__code__)
