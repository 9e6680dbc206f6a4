import errno
import importlib.util
import tempfile

import numba
import pytest

from conformal.jit import compile_with_cache


@pytest.mark.parametrize("has_cache_directory", [False, True])
def test_a_read_only_cache_is_loaded_and_never_written(tmp_path, monkeypatch, has_cache_directory):
    path = tmp_path / "module.py"
    path.write_text("def double(x):\n    return 2 * x\n")
    spec = importlib.util.spec_from_file_location("tempfile", path)  # any importable name
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    cache_directory = str(tmp_path / "cache") if has_cache_directory else ""
    monkeypatch.setattr(numba.config, "CACHE_DIR", cache_directory)
    assert compile_with_cache(module.double)(2) == 4
    cached_paths = set(tmp_path.rglob("*.nb?"))

    def refuse_write(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    # Numba tests a directory this way. File modes would not stop the root user.
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse_write)
    double = compile_with_cache(module.double)
    assert (double(3), double(0.25)) == (6, 0.5)
    assert (double.stats.cache_hits.total(), double.stats.cache_misses.total()) == (1, 1)
    assert set(tmp_path.rglob("*.nb?")) == cached_paths
