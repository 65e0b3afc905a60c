import os
import subprocess
import sys

import pytest

SCRIPT = "import jaxmiss, jax; print(jax.config.jax_compilation_cache_dir, jax.numpy.ones(1).dtype)"


@pytest.mark.skipif(sys.platform != "linux", reason="sets the cache folder through XDG_CACHE_HOME")
@pytest.mark.parametrize("own", [False, True])
def test_the_cache_is_on_by_default_and_yields_to_the_users(tmp_path, own):
    environment = {key: value for key, value in os.environ.items() if "COMPILATION_CACHE" not in key}
    environment |= {"XDG_CACHE_HOME": str(tmp_path)} | ({"JAX_COMPILATION_CACHE_DIR": "mine"} if own else {})
    output = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, cwd=tmp_path
    )
    assert output.stdout.split() == ["mine" if own else str(tmp_path / "jaxmiss"), "float64"]
