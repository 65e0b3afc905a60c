"""The process-wide JAX settings that the package needs."""

import os
from pathlib import Path

import jax
import platformdirs

CACHE_BYTES = 1 << 30


def own_cache() -> Path | None:
    """The per-user cache, if JAX is using it."""
    folder, settings = platformdirs.user_cache_path("jaxmiss"), jax.config.values
    return (
        folder
        if settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"] == str(folder)
        else None
    )


def configure_jax() -> None:
    """Turn on float64, and a per-user compilation cache unless the user has set up or turned off JAX's."""
    jax.config.update("jax_enable_x64", True)
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    folder = platformdirs.user_cache_path("jaxmiss")
    try:
        # Private, because whoever can write compiled code here can run it as this user.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    if not os.access(folder, os.W_OK):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    defaults = {
        "jax_persistent_cache_min_compile_time_secs": 0.02,
        "jax_compilation_cache_max_size": CACHE_BYTES,
    }
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
