"""Decide which calls of one process are recorded, and when a program with no optimizer has done enough."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from rankwise._linked import _recorder
from rankwise._record import kernels, models, options, resuming, streams
from rankwise._record.adapters.func import outside_transforms
from rankwise._record.backward import BackwardSteps
from rankwise._record.batches import Batches
from rankwise._record.calls import Calls
from rankwise._record.devices import counting, sharing
from rankwise._record.draws import Draws
from rankwise._record.early_calls import EarlyCalls, is_part_of_building
from rankwise._record.optimizers import OptimizerSteps
from rankwise._record.own_gradients import OwnGradients
from rankwise._record.parameters import Parameters
from rankwise._record.patching import never_compiled
from rankwise._record.recomputation import Recomputations
from rankwise._record.saves import Saves
from rankwise._record.state import LastingState
from rankwise._record.tensors import local_data, tensors_in
from rankwise._record.trace import Trace


class Session:
    def __init__(self, settings: _recorder.Settings) -> None:
        self.trace = Trace(settings)
        self.parameters = Parameters(self.trace)
        self.calls = Calls(self.trace, self.parameters)
        self.optimizers = OptimizerSteps(self.trace, self.parameters)
        self.backward = BackwardSteps(self.trace, self.parameters)
        self.batches = Batches(self.trace)
        self.draws = Draws(self.trace)
        self._early_calls = EarlyCalls(self.trace)
        self.own_gradients = OwnGradients(self.trace, self.parameters)
        self.state = LastingState(self.trace, self.parameters, self.optimizers.holds)
        self.recomputations = Recomputations(self.trace, self.parameters)
        self.saves = Saves(self.trace, self._finished_iterations)
        self.optimizers.after_step = lambda: self.state.watch_reads(True)
        self.trace.before_end = self._before_end
        _recorder.track_origins(settings.feeds_rules)
        _recorder.watch_draws(self._on_draw if settings.feeds_rules or self.trace.ranks else None)
        streams.begin(settings)
        self.has_begun = False
        self._thread: int | None = None
        self._paused = 0
        self._in_schedule = False
        self._backward_in_schedule = False
        self._has_called_backward = False
        self._has_later_calls = False
        self._follows_streams = False

    @property
    def is_live(self) -> bool:
        """False in a loader's worker, in a recomputation during backward, and off the thread that trains."""
        return (
            not self._paused
            and not self.trace.has_ended
            and self._thread in (None, threading.get_ident())
            and torch._C._current_graph_task_id() == -1
            and torch.utils.data.get_worker_info() is None
        )

    @property
    def _has_trained(self) -> bool:
        return self.optimizers.exist or bool(self.backward.passes or self.backward.has_stepped)

    def _finished_iterations(self) -> int:
        return self.trace.iteration + (self.optimizers.has_open_iteration or self.backward.passes > 0)

    def note_unseen_call(self, module: nn.Module) -> None:
        is_other_thread = self._thread not in (None, threading.get_ident()) and torch._C._current_graph_task_id() == -1
        if is_other_thread and module._parameters and not self.trace.has_ended:
            self.trace.note_fact("other_threads")
        if self.trace.is_looking_ahead:
            self._has_later_calls = True
            if self.trace.stops_looking_ahead(id(module), torch.is_grad_enabled()):
                self.trace.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1

    @never_compiled
    def _on_draw(self, operator: str, result: torch.Tensor, fingerprint: str) -> None:
        if torch.utils.data.get_worker_info() is not None:
            _recorder.watch_draws(None)
        elif torch._C._current_graph_task_id() != -1:
            self.draws.repeat(result, fingerprint)
            self.recomputations.note_draw(result)
        elif self.is_live:
            call = self.calls.stack[-1] if self.calls.stack else None
            is_replayed = self.draws.observe(operator, result, fingerprint, call)
            if call is not None:
                self.calls.note_draw(is_replayed)

    def _before_end(self) -> None:
        _recorder.stop_following_streams()
        # The first reference goes on after its recording, to see whether it ends.
        with self.paused(), torch.random.fork_rng(devices=[]):
            self.saves.finish()
            self.batches.record_epochs()

    def _end_set_up(self, model: int) -> None:
        self.has_begun = True
        if devices := os.environ.get(counting.COUNTED):
            self.trace.note_fact("counted_devices", devices)
        if self.trace.settings.feeds_rules:
            if options.defaults:
                self.trace.note_fact("default_options", " ".join(sorted(options.defaults)))
            self.trace.note_fact("initial_draws", " ".join(_recorder.track_origins(False)))
            self.draws.record_early([parameter.holder for parameter in self.parameters.of_model(model)])

    def _begin_pass(self, owner: int) -> None:
        if not self.optimizers.is_stepping:
            self.optimizers.close_iteration()
        self.backward.listening = False
        self.backward.before_forward()
        if self.trace.stops_at_pass(owner, self._has_trained):
            self.trace.stop()

    def _prepare_device(self, module: nn.Module, inputs: list[torch.Tensor]) -> None:
        devices = (tensor.device for tensor in (*inputs, *itertools.islice(module.parameters(), 1)))
        device = next((each for each in devices if each.type not in ("cpu", "meta")), None)
        kernels.before_pass(self.trace, module, device is not None)
        if device is not None and not self._follows_streams:
            self._follows_streams = True
            sharing.note_use(device)
            streams.watch(self.trace, device)

    def _is_evaluation(self, module: nn.Module, inputs: list[torch.Tensor]) -> bool:
        """For a call with gradients enabled. An evaluation before a checkpoint is no part of the step after it."""
        if not module.training and self.batches.is_reading_untrained_loader:
            return True
        if any(tensor.requires_grad for tensor in inputs) or any(map(self.optimizers.holds, module.parameters())):
            return False
        # An optimizer that holds no model's weights has master weights, and may train any model.
        return any(
            self.optimizers.holds(weight) for root in models.roots(lambda _: False) for weight in root.parameters()
        )

    def _before_training(self, model: int, module: nn.Module, inputs: list[torch.Tensor]) -> None:
        is_due = self.trace.is_waiting and self.trace.iteration >= self.trace.settings.first_iteration
        if is_due and not self._is_evaluation(module, inputs):
            self.trace.stop_waiting()
            resuming.note_start(self.trace, self.batches.position)
            self.parameters.take_called_models()  # Those were called before the checkpoint.
            self.parameters.register(module)
        with self.paused():
            self.saves.record_written()
            self.state.before_training(model)

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.calls.stack:
            return self.calls.observe(module, run, args, kwargs)
        self.trace.watch_clipping(False)
        self.state.watch_reads(False)
        inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
        # A loss or a transform that runs between steps starts no pass, and nor does a tracer's call with fake inputs.
        if next(module.parameters(), None) is None and self.parameters.name_of(module) is None:
            record = not self.parameters.exist and bool(module._modules)
        else:
            record = not inputs or any(local_data(tensor) is not None for tensor in inputs)
        record = record and not is_part_of_building(self._has_trained) and not self._early_calls.skips(module)
        if record:
            self._thread = threading.get_ident()
            if not self._in_schedule:
                self._begin_pass(id(module))
            with outside_transforms():
                self._prepare_device(module, inputs)
                model, _ = self.parameters.register(module)
                if not self.has_begun:
                    self._end_set_up(model)
                if torch.is_grad_enabled():
                    self._before_training(model, module, inputs)
            self.own_gradients.note_call(model)
            if not self.optimizers.exist and not self._has_called_backward and torch.is_grad_enabled():
                self.backward.before_call(model, self.calls.has_had_gradient)
            record = self.trace.admit_pass(id(module), "", torch.is_grad_enabled() or self._in_schedule)
        self._has_later_calls |= self.trace.is_looking_ahead
        try:
            if record and not self.trace.has_ended:
                return self.calls.observe(module, run, args, kwargs)
            with self.paused():
                return run(module, *args, **kwargs)
        finally:
            self.backward.listening = not self._in_schedule
            # autograd.grad is not hooked, so gradients may be clipped at any time after a forward pass.
            self.trace.watch_clipping(self._has_trained and torch.is_grad_enabled() and not self._in_schedule)

    def mark(self, name: str, tensor: torch.Tensor) -> None:
        if not self.calls.stack and not self.optimizers.is_stepping:
            self.optimizers.close_iteration()
        if self.trace.admit_pass(-1, name, True):
            self.calls.mark(name, tensor)

    @contextlib.contextmanager
    def schedule(self, schedule: object) -> Iterator[None]:
        """All the microbatches of a pipeline schedule count as one pass."""
        if self._in_schedule:
            yield
            return
        self._begin_pass(id(schedule))
        self._in_schedule, self._backward_in_schedule = True, False
        try:
            yield
        finally:
            self._in_schedule = False
        if self._backward_in_schedule:
            self.after_backward()
        self.trace.watch_clipping(self._has_trained)

    @never_compiled
    def before_backward(self, losses: object = None) -> None:
        self.backward.listening = False
        self._has_called_backward = self.optimizers.has_new_gradients = True
        self.trace.watch_clipping(False)
        self.state.watch_reads(False)
        self._early_calls.end()
        self.calls.before_backward(losses)
        self.optimizers.used_gradients.before_backward()
        self.batches.note_backward()
        if self.has_begun:
            self.calls.record_other_draws()
        if not self._in_schedule:
            self.backward.before_backward()
        _recorder.forget_clipping()

    @never_compiled
    def after_backward(self) -> None:
        self.optimizers.used_gradients.after_backward()
        if self._in_schedule:
            self._backward_in_schedule = True
            return
        if not self.optimizers.exist and self.trace.is_open:
            self.backward.after_backward()
            self.backward.listening = True
        self.trace.watch_clipping(True)

    def finish(self) -> None:
        """End the trace of a program that has ended by itself."""
        if self.trace.is_looking_ahead:
            self.trace.is_looking_ahead = False
            self.trace.note_fact("ends_after_calls" if self._has_later_calls else "ends")
            self.trace.stop()
        if not self.trace.has_ended:
            self.backward.close_iteration(last=True)
            self.optimizers.finish()
            if self.optimizers.total > 0:
                self.state.watch_reads(False)
                if self.optimizers.has_open_iteration:
                    self.trace.next_iteration()
                with self.paused():
                    self.state.record()
            self.trace.end(stopped=False)
