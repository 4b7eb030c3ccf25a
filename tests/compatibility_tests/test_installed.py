"""hotpath outside the checkout: from a wheel, and from a git URL as the Dockerfile installs it."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron.hotpath.commands import VERBS
from tests import jobs, recipes, simgpu, venvs

pytestmark = pytest.mark.full

# NGC's builds, by name and version. Its torch and triton are ours under those names.
NVIDIA = {
    "torch": "2.8.0a0+5228986c39.nv25.6",
    "pytorch-triton": "3.3.0+nvinternal",
    "transformer-engine": "2.4.0+3cd6870",
    "apex": "0.1",
    "flash-attn": "2.7.4.post1",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("installed")


@pytest.fixture(scope="module")
def repository(folder):
    return venvs.source_repository(folder / "repository")


@pytest.fixture(scope="module")
def wheel(folder, repository):
    """By way of the source distribution, which must therefore be whole."""
    venvs.run(sys.executable, "-m", "build", "--no-isolation", "-o", folder / "dist", repository)
    venv = venvs.Venv(folder / "wheel")
    venv.pip_install(*(folder / "dist").glob("*.whl"))
    return venv


@pytest.fixture(scope="module")
def image(folder, repository):
    venv = venvs.Venv(folder / "image", ("torch-*", "triton-*", "msgspec*"))
    for name, version in NVIDIA.items():
        venvs.fake_distribution(venv.site, name, version)
    backends = next(venvs.SITE.glob("torch-*/entry_points.txt"))  # where torch finds gloo
    shutil.copy(backends, next(venv.site.glob("torch-*")))
    venvs.old_resiliency_package(venv.site)
    pins = [f"{name}=={version}" for name, version in NVIDIA.items()]
    (folder / "constraint.txt").write_text("\n".join([*pins, "packaging==23.2"]))  # Core needs 24.2
    env = venvs.environment(PYTHON=venv.python, PIP_CONSTRAINT=folder / "constraint.txt")
    script, source = jobs.ROOT / "docker/install.sh", f"git+{repository.as_uri()}"
    venvs.run(script, source, f"megatron-core=={jobs.INSTALLED}", env=env, cwd=folder)
    return venv


@pytest.fixture(scope="module")
def two_nodes(folder, wheel, image):
    """One job of two torchrun nodes, one from each environment, under the PyTorch profiler."""
    settings = recipes.tiny() | {"GPUS_PER_NODE": 1, "NNODES": 2, "TRAIN_ITERS": 16}
    settings |= {"RDZV_ENDPOINT": f"127.0.0.1:{jobs.free_port()}", "RUN_DIR": folder / "run"}

    def node(venv):
        env = venvs.environment(PYTHON=venv.python, **settings)
        return venvs.run(recipes.EXAMPLES / "profile_pytorch.sh", env=env, cwd=folder, check=False)

    with ThreadPoolExecutor() as pool:
        nodes = list(pool.map(node, (wheel, image)))
    job = jobs.Job(folder / "run", [n.returncode for n in nodes], [n.stdout for n in nodes])
    assert job.codes == [0, 0], "\n\n".join(n.stderr for n in nodes)
    return job


def hotpath(venv, *arguments):
    program, folder = venv.python.with_name("hotpath"), venv.borrowed.parent
    done = venvs.run(program, *arguments, "--json", env=venvs.environment(), cwd=folder)
    return json.loads(done.stdout)


def test_the_image_keeps_nvidias_builds_and_gets_the_diff(image):
    installed = dict(path.stem.split("-") for path in image.site.glob("*.dist-info"))
    assert installed.keys() - {name.replace("-", "_") for name in NVIDIA} == {
        "megatron_core",
        "megatron_hotpath",
        "msgspec",
    }
    assert {name: installed[name.replace("-", "_")] for name in NVIDIA} == NVIDIA
    assert not (image.site / "nvidia_resiliency_ext").exists()
    assert "megatron.hotpath.install()" in (image.site / "megatron/core/__init__.py").read_text()


def test_both_installs_hold_every_file_of_the_package(repository, wheel, image):
    def package(root):
        paths = (root / "megatron/hotpath").rglob("*.*")
        return {p.relative_to(root): p.read_bytes() for p in paths if p.suffix != ".pyc"}

    assert package(wheel.site) == package(image.site) == package(repository)


def test_two_nodes_train_together(two_nodes, folder):
    assert list(two_nodes.losses) == list(range(1, 17))
    assert "data-parallel size: 2" in two_nodes.output
    assert f"on Megatron Core {jobs.INSTALLED} from {folder}" in two_nodes.output


def test_the_wheel_plans(folder, wheel):
    flags = recipes.training_flags(folder / "recipe", "train_8b.sh")
    command = [wheel.python.with_name("hotpath"), "plan", "--gpus", "8", "--json", "--", *flags]
    env = venvs.environment(HOTPATH_CACHE_DIR=simgpu.CACHE)
    assert json.loads(venvs.run(*command, env=env, cwd=folder, timeout=590).stdout)["fits"]


def test_every_command_works(two_nodes, folder, wheel, image):
    record, data = two_nodes.folder / "tensorboard", folder / "data"
    # `patches` ran in install.sh, and `storage` measures in test_slurm.py.
    # `capture` needs a running job, which test_hangs.py has. `verify` has test_verify.py.
    commands = {
        "report": (wheel, record),
        "status": (image, record),
        "compare": (image, record, record),
        "trace": (wheel, two_nodes.folder / "torch_profile"),
        "storage": (wheel, "--data-path", data, "--generate", "1MB"),
        "vendor": (wheel, folder / "tree"),
        "doctor": (image, "--data-path", data),
    }
    assert {*commands, "patches", "capture", "verify", "plan"} == VERBS.keys()
    said = {verb: hotpath(venv, verb, *rest) for verb, (venv, *rest) in commands.items()}
    assert all(document["format"] == 1 for document in said.values())
    assert (said["report"]["ranks"], said["report"]["steps"]) == (2, 16)
    assert [rank["rank"] for rank in said["trace"]["ranks"]] == [0, 1]
    assert said["status"]["state"] == "finished"
    assert said["vendor"]["versions"]["megatron-core"] == jobs.INSTALLED

    doctor = said["doctor"]
    assert doctor["megatron"]["path"] == str(image.site / "megatron/core")
    assert doctor["megatron"]["switched_on"]
    assert {patch["name"]: patch["state"] for patch in doctor["patches"]}["phases"] == "applied"
    assert [cost["holds"] for cost in doctor["filesystems"]] == ["Megatron", "torch", "data"]
