"""Lightning's Trainer and Fabric, whose `devices` must equal the number of ranks that were launched."""

import os
from typing import Any

from rankwise._launch.imports import after_import
from rankwise._record import current
from rankwise._record.patching import replaces

# Fabric's wrapper has both: the model as the strategy has wrapped it, and as the program gave it.
WRAPPED = ("_forward_module", "_original_module")
STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def _fit_to_launch(connector: Any, world: int, local_world: int) -> None:
    # The strategy stays that of several devices, so that both runs have the same sampler and wrappers.
    if connector._strategy_flag == "auto":
        connector._strategy_flag = connector._choose_strategy()
    accelerator, devices = connector.accelerator, connector._parallel_devices
    if len(devices) < local_world:
        devices = accelerator.get_parallel_devices(accelerator.parse_devices(local_world))
    connector._parallel_devices, connector._num_nodes_flag = devices[:local_world], world // local_world


def _hook_connector(connector: Any) -> None:
    choose_devices = connector._set_parallel_devices_and_init_accelerator

    @replaces(connector, "_set_parallel_devices_and_init_accelerator")
    def chosen(self: Any) -> None:
        choose_devices(self)
        asked = len(self._parallel_devices) * self._num_nodes_flag
        if current.session is None or asked == 1:
            return
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            advice = f"Lightning starts its {asked} ranks itself; add -n {asked} to compare them with one device"
            current.session.trace.note_fact("ranks_advice", advice)
            return
        world = int(os.environ["WORLD_SIZE"])
        local_world = int(os.environ.get("LOCAL_WORLD_SIZE", world))
        if asked >= world and (asked, len(self._parallel_devices)) != (world, local_world):
            _fit_to_launch(self, world, local_world)
            current.session.trace.note_fact("devices", f"{world} in place of {asked}")


def _record_as_model_call(strategy: Any, name: str) -> None:
    """Under DDP a step such as `training_step` is a call of the model. It must be one on a single device too."""
    step = getattr(strategy, name)

    @replaces(strategy, name)
    def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.model is not self.lightning_module or (session := current.live(self.model)) is None:
            return step(self, *args, **kwargs)
        return session.call(self.model, lambda _, /, *args, **kwargs: step(self, *args, **kwargs), args, kwargs)


def _hook_strategy(module: Any) -> None:
    for name in STEPS:
        _record_as_model_call(module.Strategy, name)


def install() -> None:
    for fabric in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{fabric}.connector", lambda module: _hook_connector(module._Connector))
    for trainer in ("lightning.pytorch", "pytorch_lightning"):
        connector = f"{trainer}.trainer.connectors.accelerator_connector"
        after_import(connector, lambda module: _hook_connector(module._AcceleratorConnector))
        after_import(f"{trainer}.strategies.strategy", _hook_strategy)
