"""Keeps a plain record of each watched model and optimizer, and the live tensor behind each parameter."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hyperhooks._torch.modules import buffer_table, child_table, parameter_table
from hyperhooks.capture.values import shape_of
from hyperhooks.events import Param, Root, RunState
from hyperhooks.events.keepers import KEEPERS, shape_of_weight, values_of_weight
from hyperhooks.events.optimizers import rate_of, trained_groups
from hyperhooks.events.source import is_library
from hyperhooks.tensors.unwrap import dtype_name, is_distributed
from hyperhooks.trace import Layer, LoopLog, Model, Optimizer, Parameter

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_MOST_GONE = 8

LiveOptimizers = list[tuple[torch.optim.Optimizer, Optimizer]]


def transformers_config(module: Any) -> Any:
    config = vars(module).get("config")
    return config if hasattr(type(config), "model_type") else None


def config_in(root: Root) -> Any:
    """That of the model, or of the outermost part that has one."""
    configs = (transformers_config(module) for _, module in root.named_modules())
    return next((config for config in configs if config is not None), None)


@functools.cache
def _is_from_library(home: str) -> bool:
    return is_library(getattr(sys.modules.get(home), "__file__", None) or "")


def _has_dropout(module: nn.Module) -> bool:
    """By the settings of torch's and other libraries' layers. The script's own dropout shows in a trace."""
    if isinstance(module, _DROPOUTS):
        return module.p > 0
    if isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
        return module.dropout > 0 and getattr(module, "num_layers", 2) > 1
    settings = vars(module).items() if _is_from_library(type(module).__module__) else ()
    return any(type(rate) is float and 0 < rate < 1 and "drop" in key for key, rate in settings)


def _active_adapters(name: str, layer: Any) -> list[str]:
    """The paths of the adapters that run, in a layer that declares its adapters as PEFT's do."""
    tables = getattr(type(layer), "adapter_layer_names", ())
    if not tables or getattr(layer, "merged", False):
        return []
    return [f"{name}.{table}.{key}".lstrip(".") for table in tables for key in layer.active_adapters]


def _describe(parameter: Parameter, tensor: Tensor) -> Parameter:
    parameter.shape = tuple(shape_of_weight(tensor)) if id(tensor) in KEEPERS else shape_of(tensor)
    parameter.dtype = dtype_name(tensor.dtype)
    parameter.sharded = is_distributed(tensor) or type(tensor).__name__ == "FlatParameter"
    return parameter


class ModelRecords:
    def __init__(self, log: LoopLog) -> None:
        self._log = log
        self._models: dict[Root, Model] = {}
        self._described: dict[Root, list[Param]] = {}
        self.parameters: dict[Param, Parameter] = {}
        self._by_tensor: dict[int, Parameter] = {}
        self._tensor_ids: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        self._readers: WeakKeyDictionary[Parameter, Callable[[], Tensor | None]] = WeakKeyDictionary()
        self._optimizers: WeakKeyDictionary[torch.optim.Optimizer, Optimizer] = WeakKeyDictionary()
        self._bare: dict[Optimizer, dict[int, Parameter]] = {}

    def forget_structure(self) -> None:
        self._described.clear()

    def model_of(self, root: Root, called: bool = False) -> Model:
        if (model := self._models.get(root)) is None:
            model = self._models[root] = Model(root.kind, root.kind, called=False)
            self._log.models.append(model)
            self._describe_model(root, model)
        # Asking for a name gives one, and a teacher or a copy must not use up a number.
        if not model.called and (called or root.has_name):
            model.name, model.called = root.name, True
        return model

    def _describe_model(self, root: Root, model: Model) -> None:
        self._described[root], current, adapters = root.parameters, set(root.parameters), set()
        earlier, model.layers = model.layers, {}
        for name, module in root.named_modules():
            layer = Layer(name, type(module).__name__, module.training, not child_table(module))
            if name in earlier and earlier[name].kind == layer.kind:
                layer = earlier[name]
            if _has_dropout(module):
                layer.dropout = str(layer)
            elif layer.dropout == str(layer):
                layer.dropout = None
            layer.batch_first = vars(module).get("batch_first")
            if "track_running_stats" in vars(module) and buffer_table(module).get("running_mean") is not None:
                layer.running_mean = layer.running_mean or Parameter(
                    f"{name}.running_mean", (), trainable=False
                )
                self._readers[layer.running_mean] = functools.partial(_running_mean, weakref.ref(module))
            model.layers.setdefault(name, layer)
            adapters.update(_active_adapters(name, module))
        model.parameters, model.trunk = [], root.trunk
        self._forget(lambda param: param.root is root and param not in current)
        for param in root.parameters:
            parameter = self.parameters.setdefault(param, Parameter(param.name, (), model))
            parameter.is_adapter = param.name in adapters or parameter.layer_name in adapters
            self._readers[parameter] = functools.partial(getattr, param, "tensor")
            if (tensor := param.tensor) is not None:
                model.parameters.append(_describe(parameter, tensor))
        if (config := config_in(root)) is not None:
            model.model_type = str(config.model_type)
            model.holds_several_models = "config" not in vars(root.module)
            has_head = any(
                vars(m).get("loss_type") == "ForCausalLM" or "lm_head" in child_table(m)
                for _, m in root.named_modules()
            )
            model.shifts_labels = has_head and not getattr(config, "is_encoder_decoder", False)

    def read_modes(self, root: Root) -> frozenset[str]:
        """Brings `Layer.training` up to date, and returns the layers in eval mode."""
        layers = self.model_of(root).layers
        in_eval = frozenset(name for name, module in root.named_modules() if not module.training)
        for name, layer in layers.items():
            layer.training = name not in in_eval
        return in_eval

    def refresh(self, run: RunState, between_passes: bool = False) -> None:
        """During a pass, FSDP and `functional_call` lend modules other tensors than their own."""
        self._by_tensor = {}
        for root in run.roots:
            model = self.model_of(root)
            if root.module is not None and self._described.get(root) is not root.parameters:
                self._describe_model(root, model)
            model.trained = root.trained
            for param in root.parameters:
                if (tensor := param.tensor) is not None and (parameter := self.parameters.get(param)):
                    self._by_tensor[id(tensor)] = parameter
                    parameter.trainable = tensor.requires_grad
                    parameter.was_frozen |= not parameter.trainable
                    if between_passes and self._tensor_ids.get(parameter) != id(tensor):
                        self._tensor_ids[parameter], parameter.in_optimizer = id(tensor), False
                        _describe(parameter, tensor)
        if between_passes:
            for optimizer, record in self.live_optimizers(run):
                self._describe_optimizer(optimizer, record)
                record.has_stepped = bool(run.optimizers[optimizer].updates)
            self.drop_old(run)

    def live_optimizers(self, run: RunState) -> LiveOptimizers:
        return [(optimizer, self.optimizer_of(optimizer, run)) for optimizer in list(run.optimizers)]

    def optimizer_of(self, optimizer: torch.optim.Optimizer, run: RunState) -> Optimizer:
        if (record := self._optimizers.get(optimizer)) is None:
            kind, facts = type(optimizer), run.optimizers.get(optimizer)
            record = self._optimizers[optimizer] = Optimizer(kind.__name__, facts.source if facts else None)
            record.is_stock = kind.__module__.startswith(("torch.optim.", "transformers."))
            self._log.optimizers.append(record)
        return record

    def _describe_optimizer(self, optimizer: torch.optim.Optimizer, record: Optimizer) -> None:
        groups, bare = optimizer.param_groups, self._bare.setdefault(record, {})
        record.groups = [
            [
                self._by_tensor.get(id(tensor))
                or self._bare_parameter(optimizer, tensor, (group, index), bare)
                for index, tensor in enumerate(tensors)
            ]
            for group, tensors in enumerate(trained_groups(optimizer))
        ]
        record.has_master_weights = id(optimizer) in KEEPERS and KEEPERS[id(optimizer)].has_master_weights
        record.planned_rates = [
            rate_of(group, "max_lr") or rate_of(group, "initial_lr") or 0 for group in groups
        ]
        record.state_keys = frozenset(
            map(str, next((s for s in optimizer.state.values() if type(s) is dict), ()))
        )
        for parameter in record.parameters:
            parameter.in_optimizer = True

    def _bare_parameter(
        self,
        optimizer: torch.optim.Optimizer,
        tensor: Tensor,
        place: tuple[int, int],
        bare: dict[int, Parameter],
    ) -> Parameter:
        if (parameter := bare.get(id(tensor))) is None:
            parameter = bare[id(tensor)] = _describe(Parameter("", ()), tensor)
        self._readers[parameter] = functools.partial(_held_tensor, weakref.ref(optimizer), *place, id(tensor))
        parameter.trainable = tensor.requires_grad
        return parameter

    def drop_old(self, run: RunState) -> None:
        """What is gone stays for a while, since a rule may still have to report on it."""
        log, alive = self._log, set(self._optimizers.values())
        for root, model in self._models.items():
            model.gone = root.module is None or root not in run.roots
        for record in log.optimizers:
            record.gone = record not in alive
        for root in [root for root, model in self._models.items() if model.gone][:-_MOST_GONE]:
            log.models.remove(self._models.pop(root))
            self._described.pop(root, None)
        self._forget(lambda param: param.root not in self._models)
        for record in [record for record in log.optimizers if record.gone][:-_MOST_GONE]:
            log.optimizers.remove(record)
            self._bare.pop(record, None)

    def _forget(self, applies: Callable[[Param], bool]) -> None:
        for param in list(filter(applies, self.parameters)):
            del self.parameters[param]

    def parameter_with(self, tensor: Tensor, running: nn.Module | None) -> Parameter | None:
        """FSDP lends the running module a copy, which only that module's table knows."""
        parameter = self._by_tensor.get(id(tensor))
        if parameter is not None and self.tensor_of(parameter) is tensor:
            return parameter
        keys = (
            [key for key, item in parameter_table(running).items() if item is tensor]
            if running is not None
            else ()
        )
        owned = (
            found
            for param, found in self.parameters.items()
            if param.key in keys and param.owner() is running
        )
        return next(owned, None) if keys else None

    def tensor_of(self, parameter: Parameter) -> Tensor | None:
        return self._readers[parameter]() if parameter in self._readers else None

    def values_of(self, parameter: Parameter) -> Tensor | None:
        """Under ZeRO 3 the tensor itself is empty, and this is the rank's piece."""
        tensor = self.tensor_of(parameter)
        return None if tensor is None else values_of_weight(tensor)

    def tensors_of(self, parameters: Iterable[Parameter]) -> list[Tensor]:
        return [tensor for tensor in map(self.tensor_of, parameters) if tensor is not None]


def _running_mean(module: weakref.ref[nn.Module]) -> Tensor | None:
    return getattr(module(), "running_mean", None)


def _held_tensor(
    optimizer: weakref.ref[torch.optim.Optimizer], group: int, index: int, tensor_id: int
) -> Tensor | None:
    """By its place, since a weak reference to a tensor makes `swap_tensors` raise."""
    alive = optimizer()
    groups = alive.param_groups[group : group + 1] if alive else ()
    return next((t for own in groups for t in own["params"][index : index + 1] if id(t) == tensor_id), None)
