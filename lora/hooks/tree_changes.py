"""Noticing that a model's adapted modules have been fused or replaced, at no cost to a forward pass.

Each module above an adapted layer gets a `_modules` table that reports writes. No other module is touched.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from lora.hooks.call_stack import never_compiled
from lora.packing import DIFFUSERS

_FUSED_NAMES = {packing.fused for packing in DIFFUSERS}


class Link(NamedTuple):
    """One step of the way from a component to an adapted layer."""

    parent: nn.Module
    name: str
    child: nn.Module


class TreeWatcher:
    """A watcher of a model's tree, which calls `on_fused(parent)` as soon as a watched module gains a fused layer.

    After a watched module is replaced, it calls `on_replaced()` before the next call of any module on the way there.
    It has to wait, because PEFT and quantisers replace a model's layers one by one.
    """

    def __init__(self, on_fused: Callable[[nn.Module], None], on_replaced: Callable[[], None]) -> None:
        self._on_fused = on_fused
        self._on_replaced = on_replaced
        self._links: Sequence[Link] = ()
        self._children: dict[tuple[nn.Module, str], nn.Module] = {}
        self._parents: dict[nn.Module, nn.Module] = {}
        self._pre_hooks: dict[nn.Module, RemovableHandle] = {}

    def watch(self, links: Sequence[Link]) -> None:
        """Watch these links and no others. With none, nothing of this watcher is left on the model."""
        parents = {link.parent for link in links}
        for parent in {link.parent for link in self._links} - parents:
            if isinstance(parent._modules, _Children):
                parent._modules.watchers.pop(self, None)
                if not parent._modules.watchers:
                    vars(parent)["_modules"] = dict(parent._modules)
        for parent in parents:
            if not isinstance(parent._modules, _Children):
                vars(parent)["_modules"] = _Children(parent._modules)  # a compiled module would pass `setattr` on
            vars(parent)["_modules"].watchers[self] = parent
        self._links = links
        self._children = {(parent, name): child for parent, name, child in links}
        self._parents = {child: parent for parent, _, child in links}
        if not links:
            self._remove_pre_hooks()

    def child_set(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        """Take note that `parent` now has this child."""
        if self._children.get((parent, name), child) is not child:
            self.check_before_call(child)
            self.check_before_call(parent)
        if name in _FUSED_NAMES:
            self._on_fused(parent)

    def check_before_call(self, module: nn.Module | None) -> None:
        """Have `on_replaced` run before the next call of this module, or of any above it."""
        while module is not None:
            if module not in self._pre_hooks:
                self._pre_hooks[module] = module.register_forward_pre_hook(self._check)
            module = self._parents.get(module)

    @never_compiled
    def _check(self, *_: Any) -> None:
        self._on_replaced()
        self._remove_pre_hooks()
        self.watch(self._links)

    def _remove_pre_hooks(self) -> None:
        while self._pre_hooks:
            self._pre_hooks.popitem()[1].remove()


class _Children(dict[str, Any]):
    """A module's `_modules`, which tells its watchers of each change."""

    def __init__(self, children: dict[str, Any]) -> None:
        super().__init__(children)
        self.watchers: dict[TreeWatcher, nn.Module] = {}  # each with the module that it knows this table by

    def __setitem__(self, name: str, child: nn.Module | None) -> None:
        super().__setitem__(name, child)
        if child is not None:
            for watcher, parent in list(self.watchers.items()):
                watcher.child_set(parent, name, child)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        if name.isdigit():  # a list of modules now renumbers the rest in a new table, which must be watched too
            for watcher, parent in self.watchers.items():
                watcher.check_before_call(parent)

    def __reduce__(self) -> Any:
        """Leave a copy of the module unwatched."""
        return dict, (), None, None, iter(self.items())
