import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.kernel import build


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize(
    "flags, needs",
    [pytest.param("-march=x86-64", "sse2", marks=pytest.mark.exhaustive), ("-mavx2 -mfma", "avx2")],
)
@pytest.mark.slow
def test_narrower_instruction_sets_pass_the_same_tests_on_several_threads(flags, needs):
    if needs not in host.processor()["features"]:
        pytest.skip(f"this processor has no {needs}")
    tests = Path(__file__).with_name("test_backends.py")
    run = python(
        "-m", "pytest", "-q", tests, "-k", "not xla", SPEC_JAX_CXXFLAGS=flags, SPEC_JAX_THREADS="3"
    )
    assert run.returncode == 0, run.stdout


@pytest.mark.exhaustive
def test_without_a_compiler_there_is_one_notice_and_the_same_text(tiny_folder, tmp_path):
    command = ["-m", "spec_jax", "generate", f"--target={tiny_folder}", f"--draft={tiny_folder}"]
    command += ["--max_new_tokens=9", "Hello there"]
    bare = python(*command, CXX="no-such-compiler", SPEC_JAX_CACHE=str(tmp_path))
    tuned = python(*command)
    assert bare.stderr.count("kernel is unavailable") == 1
    assert "unavailable" not in tuned.stderr
    assert bare.stdout == tuned.stdout != ""
    assert any(tmp_path.glob("*/xla/*advance*"))


def test_a_build_that_dies_of_an_illegal_instruction_is_never_loaded(tmp_path, monkeypatch):
    (tmp_path / "handlers.cc").write_text(
        'extern "C" int spec_jax_self_test() {\n#ifdef TUNED\n__builtin_trap();\n#endif\nreturn 0;}'
    )
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(build, "TUNINGS", (("-DTUNED",),))
    with pytest.raises(build.BuildError, match=r"self-test \((Illegal instruction|Trace)"):
        build.build(tmp_path)

    monkeypatch.setattr(build, "TUNINGS", (("-DTUNED",), ("-no-such-flag",), ()))
    library = build.build(tmp_path)
    whole = library.read_bytes()
    library.write_bytes(whole[:100])
    assert build.build(tmp_path).stat().st_size == len(whole)


@pytest.mark.parametrize(
    "source, cause",
    [
        ("#error no such luck", "failed .*error.*no such luck"),
        (
            'extern "C" { extern int absent; int spec_jax_self_test() { return absent; } }',
            "undefined symbol: absent|could not link",
        ),
    ],
)
def test_a_build_that_fails_shows_its_cause(tmp_path, monkeypatch, source, cause):
    (tmp_path / "handlers.cc").write_text(source)
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    with pytest.raises(build.BuildError, match=cause):
        build.build(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["handlers.cc"]


def test_the_kernel_asks_for_no_version_of_libstdcxx():
    archive = subprocess.check_output(["c++", "-print-file-name=libstdc++.a"], text=True).strip()
    if not Path(archive).is_file():
        pytest.skip("this toolchain has no static libstdc++")
    library = build.build(host.cache_folder()).read_bytes()
    assert b"libstdc++.so" not in library and b"libgcc_s.so" not in library


@pytest.mark.parametrize("function", ["AttendHead<64, float>", "AttendHead<64, BFloat16>"])
def test_the_compiler_keeps_attentions_prefetches(function):
    """They change no result, so no other test would miss them."""
    source = f'#include "attention.h"\nnamespace spec_jax {{ auto* kept = {function}; }}'
    command = ["c++", *build.FLAGS, f"-I{build.SOURCES}", "-S", "-xc++", "-", "-o-"]
    assembly = subprocess.check_output(command, input=source, text=True)
    assert re.search(r"^\s(prefetch|prfm)", assembly, re.MULTILINE)


def test_a_cache_that_cannot_be_written_gives_way_to_a_temporary_one(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPEC_JAX_CACHE", str(tmp_path / "file"))
    assert host.cache_folder.__wrapped__().is_dir()
    assert "SPEC_JAX_CACHE" in caplog.text


@pytest.mark.parametrize(
    "files, expected",
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "150000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.delenv("SPEC_JAX_THREADS", raising=False)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert host.thread_count() == expected


def test_the_thread_count_can_be_chosen(monkeypatch):
    monkeypatch.setenv("SPEC_JAX_THREADS", "3")
    assert host.thread_count() == 3
    monkeypatch.setenv("SPEC_JAX_THREADS", "0")
    with pytest.raises(InputError, match="SPEC_JAX_THREADS"):
        host.thread_count()
