"""Lightning's Trainer and Fabric, whose `devices` must equal the number of ranks that were launched."""

import os
from typing import Any

from rankwise._launch.imports import after_import
from rankwise._record import current
from rankwise._record.patching import replaces

# Fabric's wrapper has both: the model as the strategy has wrapped it, and as the program gave it.
WRAPPED = ("_forward_module", "_original_module")
CONNECTORS = {
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
}


def _fit_to_launch(connector: Any, world: int, local_world: int) -> None:
    # The strategy stays that of several devices. On a single device Trainer would never call the model as a whole.
    if connector._strategy_flag == "auto":
        connector._strategy_flag = connector._choose_strategy()
    accelerator, devices = connector.accelerator, connector._parallel_devices
    if len(devices) < local_world:
        devices = accelerator.get_parallel_devices(accelerator.parse_devices(local_world))
    connector._parallel_devices, connector._num_nodes_flag = devices[:local_world], world // local_world


def _hook(connector: Any) -> None:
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


def install() -> None:
    for name, connector in CONNECTORS.items():
        after_import(name, lambda module, connector=connector: _hook(getattr(module, connector)))  # type: ignore[misc]
