"""The CLI reference is current, and the deployment files fit the CLI."""

import json
import re
import runpy
from pathlib import Path

import yaml
from typer.main import get_command

from aegis_migrate.cli.app import app

ROOT = Path(__file__).parents[2]


def test_the_cli_reference_is_current():
    generator = runpy.run_path(ROOT / "docs" / "generate_cli.py")
    page = (ROOT / "docs" / "cli.md").read_text()
    assert page == generator["updated"](page), "run: python docs/generate_cli.py"


def test_the_kubernetes_job_runs_a_real_command_on_what_it_mounts():
    job = yaml.safe_load((ROOT / "playbooks" / "backfill-job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    name, *arguments = container["args"]
    given = get_command(app).commands[name].make_context(name, arguments).params
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert mounts.keys() == {volume["name"] for volume in pod["volumes"]}
    assert str(Path(given["playbook"]).parent) in mounts.values()
    assert given["metrics_port"] == container["ports"][0]["containerPort"]


def test_the_image_is_built_from_files_that_its_context_lets_in():
    recipe = (ROOT / "playbooks" / "Dockerfile").read_text()
    let_in = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = [p for line in re.findall(r"^COPY (?!-)(.*) \S+$", recipe, re.M) for p in line.split()]
    assert sorted(copied) == sorted(let_in)
    assert all((ROOT / path).exists() for path in copied if "*" not in path)
    assert json.loads(re.search("^ENTRYPOINT (.*)", recipe, re.M)[1]) == ["aegis-migrate"]
