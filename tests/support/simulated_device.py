"""A second torch device that computes on the CPU, under the CUDA platform's own class: `pytest --device simulated`.

Like CUDA it refuses an operator whose tensors are on two devices. It counts kernel launches, host syncs and bytes, and
rounds as TF32 and bfloat16 atomics do. It has no real kernels, streams or NCCL, and one rank.
Importing it changes torch for the whole process. An error in a backward pass aborts that: `pytest -s` shows its cause.
"""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import pairwise
from types import SimpleNamespace
from weakref import WeakSet

import torch
from torch.utils import _device, backend_registration

from verl_like import platforms
from verl_like.platforms.cuda import CUDA

NAME = "sim"
MEMORY = 80 * 2**30
# Operators that synchronize, since their result or its shape is needed on the host.
_BLOCKING = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MATMULS = {"mm", "bmm", "addmm", "baddbmm"}


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # By operator. A view launches nothing.
    syncs: Counter = field(default_factory=Counter)  # By the line of ours that waits.
    peak_bytes: int = 0


_counts = None
_storages = WeakSet()
pinned = {}  # The size of each region of the host that is registered, by its address.


def allocated():
    """Return the bytes that tensors on the simulated device hold."""
    return sum(storage.nbytes() for storage in _storages)


@contextmanager
def counting(memory=False):
    """Count launches and host syncs within the block. With `memory`, also find the peak bytes, which is slow."""
    global _counts
    _counts = Counts(peak_bytes=allocated() if memory else 0)
    try:
        yield _counts
    finally:
        _counts = None


def _note_memory():
    if _counts and _counts.peak_bytes:
        _counts.peak_bytes = max(_counts.peak_bytes, allocated())


def _note_sync():
    if _counts:
        frame = sys._getframe()
        while frame and not frame.f_globals.get("__name__", "").startswith("verl_like"):
            frame = frame.f_back
        _counts.syncs[f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "a library"] += 1


class _Stream:
    """A stand-in for a stream or an event. Nothing is ever queued."""

    def __init__(self, *_, **__):
        pass

    def record_event(self, *_):
        return self

    record = wait = wait_event = wait_stream = synchronize = query = record_event


class _Module(backend_registration._DummyBackendModule):
    """The simulated device's counterpart of `torch.cuda`."""

    Stream = Event = current_stream = _Stream
    _initialized = True

    def stream(self, *_):
        return nullcontext()

    def init(self, *_, **__):
        pass

    device = stream
    set_device = empty_cache = ipc_collect = set_rng_state = init

    def synchronize(self, *_):
        _note_sync()

    def get_rng_state(self, *_):
        return torch.zeros(1, dtype=torch.uint8, device="cpu")

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def is_bf16_supported(self, **_):
        return True

    def get_device_name(self, *_):
        return "Simulated H100"

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=MEMORY, uuid=f"GPU-{getattr(device, 'index', device)}")

    def mem_get_info(self, *_):
        return MEMORY - allocated(), MEMORY

    def max_memory_allocated(self, *_):
        return allocated()

    def cudart(self):
        def register(address, size, flags):
            assert address % 4096 == 0 and address not in pinned
            pinned[address] = size
            return 0

        return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
DEVICE = torch.device(NAME, 0)


class DeviceTensor(torch.Tensor):
    """A tensor on the simulated device. Its data is the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=DEVICE, **layout)
        tensor.host = host
        _storages.add(host.untyped_storage())
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def untyped_storage(self):
        return self.host.untyped_storage()

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        _note_sync()
        return self.host.tolist()

    def numpy(self, **_):
        raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")

    def new_tensor(self, data, dtype=None, device=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=device or DEVICE)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if set(types) - {DeviceTensor}:  # A DTensor unwraps itself first.
            return NotImplemented
        name, kwargs = operator.overloadpacket.__name__, dict(kwargs or {})
        if name == "record_stream":
            return None
        if name == "_conj":  # Torch would only set a flag on the host's tensor, which no operator here reads.
            return DeviceTensor(torch.conj_physical(args[0].host))
        if name == "_has_compatible_shallow_copy_type":
            return all(isinstance(each, DeviceTensor) for each in args)
        tensors = []

        def unwrap(tensor):
            tensors.append(tensor)
            return getattr(tensor, "host", tensor)

        host_args, host_kwargs = _map(unwrap, args), {key: _map(unwrap, each) for key, each in kwargs.items()}
        target = kwargs.get("device") or DEVICE
        if _check_devices(operator, name, args, kwargs, tensors):
            _note_sync()
        if _counts and not operator.is_view:
            _counts.launches[name] += 1
        if "device" in kwargs and target.type == NAME:
            host_kwargs["device"] = torch.device("cpu")

        if name in _MATMULS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            host_args = [*host_args[:-2], *map(_as_tf32, host_args[-2:])]
        with torch._C._AutoDispatchBelowADInplaceOrView():
            result = _ONLY_ON_A_GPU.get(name, operator)(*host_args, **host_kwargs)
        if target.type != NAME:
            return result
        given = {id(getattr(each, "host", each)): each for each in tensors}

        def wrap(value):
            if (same := given.get(id(value))) is None:
                return DeviceTensor(value)
            if (same.shape, same.stride()) != (value.shape, value.stride()):  # As by `unsqueeze_` or `out=`.
                same.data = DeviceTensor(value)
            return same

        result = _map(wrap, result)
        _note_memory()
        return result


def _map(function, value):
    """Apply `function` to the tensors in nested lists and tuples. Torch's `tree_map` would take most of the time."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map(function, each) for each in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _check_devices(operator, name, args, kwargs, tensors):
    """Raise where CUDA would. Returns whether the host would wait for the device."""
    on_host = [each for each in tensors if each.device.type == "cpu" and each.ndim]  # A scalar may be anywhere.
    if name == "copy_":
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        return _copy_waits(args[1], args[0], non_blocking)
    if name == "_to_copy":
        return (kwargs.get("device") or DEVICE).type == "cpu"
    if name in _INDEXING:  # Indices may be on the host, and are then copied.
        indices = [each for each in args[1] if each is not None]
        if all(any(each is index for index in indices) for each in on_host):
            return bool(on_host) or any(index.dtype == torch.bool for index in indices)
    if on_host:
        message = f"Expected all tensors to be on the same device, but found {DEVICE} and cpu in {operator}"
        print(message, file=sys.stderr)
        raise RuntimeError(message)
    return name in _BLOCKING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _copy_waits(source, target, non_blocking):
    """Whether a copy waits for the device's queued work.

    A non-blocking one does not, except for a download to pageable memory.
    """
    if target.device.type != "cpu":
        return source.device.type == "cpu" and not non_blocking
    return not (non_blocking and any(0 <= target.data_ptr() - start < size for start, size in pinned.items()))


def _as_tf32(matrix):
    """Round to TF32's ten bits of mantissa."""
    if matrix.dtype != torch.float32:
        return matrix
    return ((matrix.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def _flash_scores(query, key, value, cu_seqlens_q, cu_seqlens_k, causal, scale, window_size_left, window_size_right):
    """Check the inputs as the real kernel does. Returns masked scores, and the keys and values for each query head."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16, "it takes 16-bit floats"
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert window_size_right == 0 if causal else window_size_left == window_size_right == -1
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(query), len(key))
    assert key.shape == value.shape and query.shape[2] % 8 == 0 and query.shape[2] <= 256
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for rows, columns in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        block = visible[slice(*rows), slice(*columns)]
        own = block.shape[1] - block.shape[0]  # The diagonal, aligned bottom-right.
        block.fill_(True).tril_(own if causal else block.shape[1])
        if window_size_left >= 0:
            block.triu_(own - window_size_left)
    key, value = (each.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query.float().transpose(0, 1) @ key.permute(1, 2, 0) * scale
    return scores.masked_fill(~visible, -torch.inf), key.transpose(0, 1), value.transpose(0, 1)


def _flash_forward(query, key, value, cu_seqlens_q, cu_seqlens_k, _, __, dropout, causal, debug, **options):
    scores, _, value = _flash_scores(query, key, value, cu_seqlens_q, cu_seqlens_k, causal, **options)
    output = (scores.softmax(-1) @ value).transpose(0, 1).to(query.dtype).contiguous()
    return output, scores.logsumexp(-1), torch.zeros(2, dtype=torch.uint64), torch.empty(()), torch.empty(0)


def _flash_backward(grad, query, key, value, output, lse, cu_seqlens_q, cu_seqlens_k, *rest, **options):
    assert grad.dtype == output.dtype == query.dtype and lse.dtype == torch.float and lse.is_contiguous()
    scores, keys, values = _flash_scores(query, key, value, cu_seqlens_q, cu_seqlens_k, rest[3], **options)
    queries, grad, output = (each.float().transpose(0, 1) for each in (query, grad, output))
    probs = (scores - lse[..., None]).exp()
    grad_scores = probs * (grad @ values.mT - (grad * output).sum(-1, keepdim=True)) * options["scale"]
    shared = [(grad_scores.mT @ queries), (probs.mT @ grad)]
    results = grad_scores @ keys, *(each.unflatten(0, (key.shape[1], -1)).sum(1) for each in shared)
    return tuple(each.transpose(0, 1).to(query.dtype).contiguous() for each in results)


def _index_add(target, dim, index, source, **options):
    """Add as atomics do: each sum is rounded to the target's dtype before the next."""
    if target.dtype != torch.bfloat16 or len(index.unique()) == len(index):
        return target.index_add_(dim, index, source, **options)
    for place, row in zip(index.tolist(), source.unbind(dim), strict=True):
        target.select(dim, place).add_(row, **options)
    return target


_ONLY_ON_A_GPU = {
    "index_add_": _index_add,
    "index_add": lambda target, *args, **options: _index_add(target.clone(), *args, **options),
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "histc": lambda values, *args, **kwargs: torch.histc(values.float(), *args, **kwargs).to(values.dtype),
}


def _factory(operator, *args, **kwargs):
    result = DeviceTensor(operator(*args, **kwargs | {"device": torch.device("cpu")}))
    _note_memory()
    return result


def _copy_from(source, target, non_blocking=False):
    """Torch calls this where it has turned Python's dispatch off, as in indexing by a list."""
    if _copy_waits(source, target, non_blocking):
        _note_sync()
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def _from_lists(make):
    @wraps(make)
    def on_any_device(data, *args, device=None, **kwargs):
        if device is None or torch.device(device).type != NAME or isinstance(data, torch.Tensor):
            return make(data, *args, device=device, **kwargs)
        _note_sync()  # A copy from pageable memory.
        data = _map(torch.Tensor.cpu, data) if isinstance(data, list) else data  # It may hold the device's scalars.
        return DeviceTensor(make(data, *args, device="cpu", **kwargs))

    return on_any_device


def _resize(storage, size):
    torch._C.StorageBase.resize_(storage, size)
    _note_memory()
    return storage


_library = torch.library.Library("aten", "IMPL")
for _name in ("empty.memory_format", "empty_strided.default", "arange.default", "arange.start", "arange.start_step"):
    _packet, _overload = _name.split(".")
    _operator = getattr(getattr(torch.ops.aten, _packet), _overload)
    _library.impl(_operator, partial(_factory, _operator), "PrivateUse1")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
_device._device_constructors()  # `with torch.device(...)` must know the original functions.
torch.tensor, torch.as_tensor = _from_lists(torch.tensor), _from_lists(torch.as_tensor)
torch.UntypedStorage.resize_ = _resize
torch.autograd.set_multithreading_enabled(False)  # So that an abort's traceback shows which backward pass it was in.


class SimulatedCUDA(CUDA):
    """The CUDA platform on the simulated device, without NCCL, CUDA graphs or Triton."""

    device_type = NAME
    compiles_layers = False  # Its tests ask for it, since tracing takes seconds.
    collective_backend = f"cpu:gloo,{NAME}:gloo"
    process_group, create_graph_pool = platforms.Platform.process_group, platforms.Platform.create_graph_pool
    check_kernels = platforms.Accelerator.check_kernels

    def device_count(self):
        return 1


platforms._BUILT_IN["cuda"] = SimulatedCUDA
