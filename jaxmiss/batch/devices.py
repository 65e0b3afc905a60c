"""Which devices compute, and how much they can hold."""

import os

import jax

from jaxmiss.errors import InputError, check_choice
from jaxmiss.extras import advice

DEVICES = ("auto", "cpu", "gpu")


def use_device(name: str = "auto") -> str:
    """Compute on the ``"cpu"``, the ``"gpu"``, or with ``"auto"`` the best at hand, and describe it.

    JAX keeps its choice for the whole process, so call this before anything has been computed.
    """
    check_choice("device", name, DEVICES)
    if name == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if name == "cpu" and not on_cpu():
        raise InputError("JAX already computes on an accelerator. Choose the device first, or set JAX_PLATFORMS=cpu.")
    if name == "gpu" and jax.default_backend() != "gpu":
        raise InputError(f"JAX finds no GPU. It needs an NVIDIA driver and {advice('cuda')}")
    return description()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count() -> int:
    """Threads that each keep a call in flight: one per core, or enough to keep an accelerator fed."""
    return core_count() if on_cpu() else min(core_count(), 4)


def description() -> str:
    count = jax.local_device_count()
    if on_cpu():
        return f"{core_count()} CPU core{'s' * (core_count() > 1)}" + f", as {count} devices" * (count > 1)
    return f"{count} x {jax.local_devices()[0].device_kind}"


def available_memory() -> int:
    """Bytes free for computing on one device."""
    if on_cpu():
        import psutil

        return psutil.virtual_memory().available // jax.local_device_count()
    return min(device.memory_stats()["bytes_limit"] for device in jax.local_devices())


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
