"""What is specific to one framework or PyTorch subsystem. To add one, write a file here and list it in these tables.

An adapter must not import its framework, which the program may never use: see `after_import`.
"""

from rankwise._record.adapters import amp, collectives, ddp, dtensor, dynamo, fsdp, func, pipelining, replicated

# () -> None. Patch PyTorch, before the settings are known.
INSTALLERS = (amp.install, pipelining.install, replicated.install)
# (settings) -> None. Run when recording begins.
STARTERS = (collectives.begin, dynamo.begin)

# A wrapper module is left out of names. It is known by the attribute that holds its child, or by that and its class.
WRAPPED_ATTRIBUTES = frozenset({fsdp.WRAPPED, dynamo.WRAPPED, "_checkpoint_wrapped_module"})
WRAPPER_CLASSES = {"module": ddp.WRAPPERS}
# (module) -> whether it averages gradients over several ranks.
DATA_PARALLEL_TESTS = (ddp.is_data_parallel, fsdp.is_data_parallel)
# (module) -> the functions through which it passes gradients.
GRADIENT_HOOK_READERS = (ddp.gradient_hooks,)
# (model, module, ids of the tensors seen so far) -> the parameters inside the module's flat buffers.
UNFLATTENERS = (fsdp.unflatten,)

# (tensor, function that unwraps fully) -> the values inside a wrapper tensor, or None for any other tensor.
UNWRAPPERS = (func.unwrap, dtensor.unwrap, collectives.unwrap)
# (tensor, its local values) -> the placement that the tensor declares, or None.
PLACEMENT_READERS = (dtensor.placement_of,)
