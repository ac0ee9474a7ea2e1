"""The layers, the public names and the docs."""

import ast
import asyncio
import importlib.util
import re
import runpy

import pytest

import cudaflow as cf
from kit import ROOT, command

LAYERS = [
    *(
        "errors",
        "interrupts",
        "locks",
        "values",
        "elements",
        "ranges",
        "runtime",
        "ownership",
        "interop",
        "resources",
    ),
    *("kernels", "operations", "graph", "stream", "analysis", "census", "torch"),
    *("__init__", "cli", "__main__"),
]
# Those in interop/pytorch are imported only once the program has imported PyTorch.
TORCH_IMPORTERS = ("torch", "torch"), ("_cuda", "torch"), ("pytorch", "torch")
SOURCES = sorted((ROOT / "cudaflow").rglob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOTNET = (ROOT / "docs/from-dotnet.md").read_text()


def imports(path):
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer(module):
    name = [*module.split("."), ""][1]
    return LAYERS.index(name if name in LAYERS else "__init__")


def test_each_layer_imports_only_from_those_above_it():
    for path in SOURCES:
        own = LAYERS.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        for module in imports(path):
            assert not module.startswith("cudaflow") or layer(module) <= own, (path, module)


def test_only_the_door_imports_cuda_and_only_our_subpackage_imports_a_framework():
    found = {
        (path.name, module)
        for path in SOURCES
        for module in imports(path)
        if module.partition(".")[0] in ("cuda", "cupy", "torch")
        and (path.parent.name, module.partition(".")[0]) not in TORCH_IMPORTERS
    }
    assert found == {
        ("bindings.py", "cuda.bindings"),
        ("bindings.py", "cuda.bindings.nvrtc"),
        ("bindings.py", "cuda.bindings.runtime"),
        ("bindings.py", "cuda.pathfinder.find_nvidia_header_directory"),
    }


def test_the_public_names_are_listed():
    public = {name for name, value in vars(cf).items() if type(value) is not type(cf)}
    assert {name for name in public if name[0] != "_"} <= set(cf.__all__)
    assert all(hasattr(cf, name) for name in cf.__all__)


def test_importing_calls_no_cuda_and_starts_no_thread():
    script = """
from cuda.bindings import runtime
import sys, threading
for name in "cudaGetDeviceCount", "cudaGetDevice", "cudaDriverGetVersion", "cudaFree":
    setattr(runtime, name, None)
import cudaflow
print(threading.active_count(), {"asyncio", "torch", "cupy"} & set(sys.modules))
"""
    assert command("-c", script, CUDAFLOW_SIMULATE="0").stdout == "1 set()\n"


def examples(text):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p.read_text())], ids=lambda p: p.stem
)
def test_the_examples_run(page):
    code = examples(page.read_text())
    if "import torch" in code and (cf.SIMULATED or not importlib.util.find_spec("torch")):
        pytest.skip("needs PyTorch on a GPU")
    exec(compile(code, page, "exec"), {})


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_the_example_programs_check_their_own_results(example):
    assert "assert" in example.read_text()
    runpy.run_path(example, run_name="__main__")


def test_the_solver_counts_its_rounds_and_says_when_it_fails():
    solve = runpy.run_path(ROOT / "examples/conjugate_gradient.py")["solve"]
    x, rounds = solve([5], limit=1)
    assert (x.tolist(), rounds) == ([2], 1)
    with pytest.raises(ArithmeticError, match="after 1 rounds"):
        solve([1, 2, 7], limit=1)


def test_the_service_leaves_no_caller_waiting():
    async def main():
        service = runpy.run_path(ROOT / "examples/batching_service.py")["Service"]()
        serving = asyncio.create_task(service.serve())
        asks = map(service.ask, ([3], [1] * 64))
        bad, good = await asyncio.gather(*asks, return_exceptions=True)
        assert (type(bad), good) == (ValueError, 8)
        late = asyncio.create_task(service.ask([1] * 64))
        await asyncio.sleep(0)
        serving.cancel()
        await asyncio.wait([serving, late], timeout=20)
        assert late.cancelled()

    asyncio.run(main())


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            text = "" if path.is_dir() else path.read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            assert not anchor or anchor in (h.lower().replace(" ", "-") for h in headings)


def dotnet_rows():
    for section in DOTNET.split("\n## ")[1:]:
        for members, spellings in re.findall(r"^\| (`.*?) \| (.*) \|$", section, re.MULTILINE):
            names = [f"{section.split()[0]}.{name}" for name in re.findall(r"`(\w+)`", members)]
            yield pytest.param(names, re.findall(r"`([^`]+)`", spellings), id=names[0])


def test_every_dotnet_member_is_on_the_page_once():
    listed = [name for row in dotnet_rows() for name in row.values[0]]
    assert sorted(listed) == sorted((ROOT / "tests/dotnet_members.txt").read_text().split())


@pytest.mark.parametrize(("members", "spellings"), list(dotnet_rows()))
def test_each_dotnet_spelling_runs(members, spellings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert spellings
    try:
        code = "\n".join([examples(DOTNET), *spellings])
        if coroutine := eval(compile(code, "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {}):
            asyncio.run(coroutine)
    except cf.NotSupportedError as error:
        pytest.skip(re.search(r"needs a driver and bindings for CUDA 13\.\d", str(error))[0])
