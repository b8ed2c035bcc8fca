"""Finding each item's Orbax handler, and turning Orbax's several ways to pass items into one `Call` for each."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import orbax.checkpoint as ocp

from ckptkeeper.format.contents import DEFAULT_ITEM
from ckptkeeper.format.orbax_files import METRICS_ITEM

TREE_HANDLERS = (ocp.PyTreeCheckpointHandler, ocp.StandardCheckpointHandler)


class Call(NamedTuple):
    """One item's part in a save or a restore."""

    handler: Any
    args: Any = None
    """None for a handler that has no args class, which takes `plain` and `keywords`."""
    plain: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = {}

    def run(self, method: str, folder: Any) -> Any:
        keywords = self.keywords if self.args is None else {"args": self.args}
        return getattr(self.handler, method)(folder, *self.plain, **keywords)


class Handlers:
    def __init__(self, checkpointers: Any, names: Sequence[str] | None, handlers: Any, registry: Any) -> None:
        ways = {"checkpointers": checkpointers, "item_names": names, "item_handlers": handlers}
        ways["handler_registry"] = registry
        given = [name for name, value in ways.items() if value is not None]
        if len(given) > 1 and given != ["item_names", "item_handlers"]:
            raise ValueError(f"{' and '.join(f'`{name}`' for name in given)} are mutually exclusive. Give one of them.")
        self.blocking = False
        """Whether the checkpointers, if there are any, are all synchronous."""
        if checkpointers is not None:
            named = checkpointers if isinstance(checkpointers, Mapping) else {DEFAULT_ITEM: checkpointers}
            if not all(isinstance(one, ocp.Checkpointer) for one in named.values()):
                raise ValueError(f"Invalid type for `checkpointers`. Found {checkpointers}.")
            self.blocking = not any(isinstance(one, ocp.AsyncCheckpointer) for one in named.values())
            handlers = {name: _unwrapped(one.handler) for name, one in named.items()}
            handlers = handlers if named is checkpointers else handlers[DEFAULT_ITEM]
        is_single = handlers is not None and not isinstance(handlers, Mapping)
        if is_single and names:
            raise ValueError("`item_handlers` in default item mode and `item_names` should not be provided together.")
        self._only_declared = names is not None or handlers is not None
        self.single: bool | None = is_single if self._only_declared else None
        """Whether there is one unnamed item. If the constructor does not say, the first use does."""
        self._registry = registry or ocp.handlers.DefaultCheckpointHandlerRegistry()
        self._known: dict[str, Any] = dict.fromkeys(names or ())
        self._known |= {DEFAULT_ITEM: handlers} if is_single else handlers or {}
        self._known |= {name: one for (name, _), one in self._registry.get_all_entries().items() if name}
        self._known[METRICS_ITEM] = ocp.JsonCheckpointHandler(METRICS_ITEM)

    def infer_single(self, single: bool) -> None:
        if self.single is None:
            self.single = single

    def calls(self, items: Any, keywords: Any, args: Any, *, saving: bool) -> dict[str, Call]:
        """The call for each item. `args` is the newer way of passing them; `items` and `keywords` are the older."""
        if isinstance(items, ocp.args.CheckpointArgs):
            raise ValueError("Found an instance of `CheckpointArgs` provided for `items`. Pass it as `args=`.")
        if args is None:
            if self.single:
                items = None if items is None else {DEFAULT_ITEM: items}
                keywords = None if keywords is None else {DEFAULT_ITEM: keywords}
            items, keywords = items or {}, keywords or {}
            names = items if saving else {**items, **keywords}
            return {name: self._from_value(name, items.get(name), keywords.get(name) or {}, saving) for name in names}
        if not isinstance(args, ocp.args.CheckpointArgs):
            raise ValueError(f"Expected args of type `CheckpointArgs`; found {type(args)}.")
        if self.single and isinstance(args, ocp.args.Composite):
            raise ValueError("Cannot provide `args` of type `Composite` when dealing with a single, unnamed item.")
        if not self.single and not isinstance(args, ocp.args.Composite):
            raise ValueError(
                "Must provide `args` of type `Composite` when dealing with multiple checkpointable objects."
            )
        named = {DEFAULT_ITEM: args} if self.single else dict(args.items())
        return {name: self._from_args(name, one, saving) for name, one in named.items()}

    def known(self, name: str) -> Any:
        return self._known.get(name)

    def default_restore(self, name: str, stored_handler: str | None) -> Call:
        """The call that restores an item for which the caller gave no arguments."""
        handler = self.known(name)
        if handler is None:
            # Only classes that are loaded and registered already: a checkpoint must not choose what is imported.
            module, _, attribute = str(stored_handler).rpartition(".")
            kind = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
            if not isinstance(kind, type) or not ocp.args.has_registered_args(kind):
                raise ValueError(
                    f'Item "{name}" was found in the checkpoint, but could not be restored: its handler is unknown. '
                    "Pass `args=` for the items that you want, or give the manager `item_handlers`."
                )
            handler = kind()
        if not ocp.args.has_registered_args(handler):
            return Call(handler)
        _, restore_args = ocp.args.get_registered_args_cls(handler)
        try:
            return Call(handler, restore_args())
        except TypeError as error:
            raise ValueError(f'Item "{name}" cannot be restored without `args=`: {error}') from None

    def close(self) -> None:
        for handler in self._known.values():
            if hasattr(handler, "close"):
                handler.close()

    def _from_value(self, name: str, value: Any, keywords: Mapping[str, Any], saving: bool) -> Call:
        handler = self.known(name)
        if handler is None:
            raise ValueError(f'Unknown key "{name}": it has no handler. Pass `args=`, or give `item_handlers`.')
        if not ocp.args.has_registered_args(handler):
            return Call(handler, None, (value,), keywords)
        save_args, restore_args = ocp.args.get_registered_args_cls(handler)
        args_class = save_args if saving else restore_args
        return Call(handler, args_class(value, **keywords))

    def _from_args(self, name: str, args: Any, saving: bool) -> Call:
        handler = self.known(name)
        if args is None:
            if saving or handler is None:
                raise ValueError(f'Provided `None` for `CheckpointArgs`, and item "{name}" has no handler to ask.')
            return self.default_restore(name, None)
        for key in (name, None):
            if self._registry.has(key, args):
                self._known[name] = self._registry.get(key, args)
                return Call(self._known[name], args)
        kind = ocp.args.get_registered_handler_cls(args)
        if handler is None and (name in self._known or not self._only_declared):
            handler = self._known[name] = kind()
        if not isinstance(handler, kind):
            declared = {name: type(one).__name__ for name, one in self._known.items() if one}
            raise ValueError(
                f'Item "{name}" with {type(args).__name__} does not match with any registered handler: {declared}.'
            )
        return Call(handler, args)


def type_name(handler: Any) -> str:
    """The handler's name as Orbax records it. Grain's handler has no `typestr`."""
    kind = type(handler)
    return handler.typestr() if hasattr(handler, "typestr") else f"{kind.__module__}.{kind.__qualname__}"


def _unwrapped(handler: Any) -> Any:
    """Removes the private wrapper that a `Checkpointer` puts around a handler without an args class."""
    return vars(handler)["_handler"] if type(handler).__name__.endswith("LegacyCheckpointHandlerWrapper") else handler
