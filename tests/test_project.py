"""The shape of the project: its layers, its docs and its packaging."""

import ast
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

LAYERS = [
    ["conformal.jit"],
    ["conformal.cgroups"],
    ["conformal.arrays", "conformal.errors", "conformal.limits", "conformal.text"],
    ["conformal.type_levels"],
    ["conformal.archive", "conformal.kernels", "conformal.alarms"],
    ["conformal.encoding", "conformal.storage"],
    ["conformal.training", "conformal.significance", "conformal.label_rates"],
    ["conformal.settings", "conformal.calibration"],
    ["conformal.neighbours", "conformal.schema", "conformal.taxonomy"],
    ["conformal.decision_settings", "conformal.decisions", "conformal.label_inputs"],
    ["conformal.scorers", "conformal.adaptive_levels"],
    ["conformal.estimators"],
    ["conformal.provisional", "conformal.outliers"],
    ["conformal.compatibility", "conformal.p_values"],
    ["conformal.model"],
    ["conformal.batch", "conformal.general", "conformal.validation"],
    ["conformal.inputs", "conformal.decision_rule"],
    ["conformal.predictor"],
    ["conformal.classifier"],
    ["conformal"],
    ["streamer", "streamer.errors", "streamer.backoff", "streamer.failpoints"],
    ["streamer.tls"],
    ["streamer.engine"],
    ["streamer.config", "streamer.warm_up"],
    ["streamer.formats"],
    ["streamer.files", "streamer.kafka"],
    ["streamer.journal"],
    ["streamer.monitoring", "streamer.report"],
    ["streamer.replay"],
    ["streamer.audit", "streamer.check", "streamer.service"],
    ["streamer.cli"],
    ["streamer.__main__"],
]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}


def get_package(module):
    return ".".join(module.removesuffix(".__init__").split(".")[:2])


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (each if each in DEPTH else node.module for each in submodules)


def test_imports_point_one_way():
    for path in [*ROOT.glob("conformal/**/*.py"), *ROOT.glob("streamer/**/*.py")]:
        importer = get_package(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert importer in DEPTH, f"add {importer} to LAYERS"
        for package in set(map(get_package, list_imports(path))) & DEPTH.keys() - {importer}:
            assert DEPTH[package] < DEPTH[importer], f"{path} imports {package}"


def test_every_link_in_the_docs_has_a_target():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{page.name}: {target}#{anchor}"


@pytest.mark.parametrize("page", ["README.md", "docs/library.md", "docs/decisions.md"])
def test_the_python_in_the_docs_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, {})
    assert capsys.readouterr().out


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    for name in ("conformal", "streamer"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    venv.create(environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", source], check=True)
    shutil.rmtree(source)
    # The dependencies are shared. A directory named in a .pth file has its own .pth files ignored,
    # so the editable install of this checkout is not visible.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "shared.pth").write_text("\n".join(site.getsitepackages()))
    for path in ROOT.glob("conformal/**/*.nb[ic]"):  # Compiling again would take a minute.
        target = packages / path.relative_to(ROOT)
        if target.parent.exists():
            shutil.copy(path, target)
    process = subprocess.run(
        [environment / "bin" / "streamer", "demo"],
        cwd=tmp_path,
        env={},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "1,797" in process.stdout
    assert list(packages.glob("streamer/report/templates/report.html"))
