"""docs/contributing.md describes the sessions."""

import os
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "docs", "tests", "pytorch", "package", "notebooks"]
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent.resolve()
SIMULATED = {"CUDAFLOW_SIMULATE": "1"}
NVRTC = {"12": "nvidia-cuda-nvrtc-cu12==12.9.*", "13": "nvidia-cuda-nvrtc=={}.*"}
# For each Python: the oldest and newest bindings of CUDA 12 and 13 that it can install.
BINDINGS = {
    "3.12": ("12.9.7", "12.9.11", "13.3.0", "13.5.1"),
    "3.13": ("12.9.7", "12.9.11", "13.3.0", "13.5.1"),
    "3.14": ("12.9.7", "12.9.11", "13.3.0", "13.5.1"),
    "3.15": ("12.9.10", "12.9.11", "13.4.4", "13.5.1"),
}
MATRIX = [(python, version) for python, versions in BINDINGS.items() for version in versions]
OLDEST = "attrs==23.1.0", "numpy==2.2.5", "pytest==8.2.0"
PEERS = "torch", "cupy-cuda13x"


@nox.session
@nox.parametrize("python,bindings", MATRIX, ids=[f"{p}-{b}" for p, b in MATRIX])
def tests(session: nox.Session, bindings: str) -> None:
    nvrtc = NVRTC[bindings[:2]].format(bindings.rpartition(".")[0])
    pins = OLDEST if (session.python, bindings) == MATRIX[0] else ()
    session.install(f".[cu{bindings[:2]},test]", f"cuda-bindings=={bindings}", nvrtc, *pins)
    session.run("pytest", "-q", *session.posargs)


@nox.session
def pytorch(session: nox.Session) -> None:
    session.install(".[test,torch]", "transformers", "peft", "timm", "lightning")
    session.run("python", "-c", "import torch")  # Without it, the tests would be skipped.
    session.run("pytest", "-q", "tests/graphed", "tests/pytorch", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    session.install(".[lint]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    session.install(".[lint]")
    session.run("mypy", "--strict", "cudaflow")
    with session.chdir(session.create_tmp()):
        session.run("mypy", "--strict", "--config-file=", str(ROOT / "tests/user_types.py"))


@nox.session
def docs(session: nox.Session) -> None:
    session.install(".[docs]")
    session.run("mkdocs", "build", "--site-dir", "build/site")


@nox.session
def package(session: nox.Session) -> None:
    session.install("build", ".")
    folder = Path(session.create_tmp()).resolve()
    session.run("python", "-m", "build", "--outdir", str(folder))
    with session.chdir(folder):
        for source in *folder.glob("*.whl"), *folder.glob("*.tar.gz"), f"git+{ROOT.as_uri()}":
            session.install("--force-reinstall", "--no-deps", str(source))
            session.run("python", "-m", "cudaflow", "demo", env=SIMULATED)


@nox.session
def notebooks(session: nox.Session) -> None:
    on_gpu = "--all" in session.posargs
    session.install(".[cu13,notebooks,torch]" if on_gpu else ".[notebooks]")
    paths = [p for p in sorted(ROOT.glob("notebooks/*.ipynb")) if on_gpu or "pytorch" not in p.name]
    options, env = (["--inplace"], {}) if on_gpu else ([], SIMULATED)
    session.run("jupyter", "execute", *options, *map(os.fspath, paths), env=env)


@nox.session
def gpu(session: nox.Session) -> None:
    session.install(".[cu13,test]", *PEERS)
    session.run("pytest", "--require-gpu", *session.posargs)


@nox.session
def benchmarks(session: nox.Session) -> None:
    session.install(".[cu13]", *PEERS, "torchvision", "transformers", "matplotlib")
    session.install("--upgrade", "cuda-core")
    session.run("python", "-m", "benchmarks", *session.posargs)
