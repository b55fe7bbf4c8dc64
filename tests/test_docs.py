"""The commands and links in the docs work, and so does a bertjob installed outside the checkout."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from make_corpus import make_documents
from make_reference import build_reference
from support import ROOT, Process, run_cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT_RUN_OPTIONS = ["--set=training.total_training_steps=3", "--set=training.global_batch_size=2"]
TINY_MODEL_OPTIONS = ["--set=bert_model_config.hidden_size=32", "--set=bert_model_config.num_hidden_layers=1"]


def read_code_blocks(page):
    """Return the language and the code of each `bash` or `python` block in the Markdown file `page`."""
    return re.findall(r"```(bash|python)\n(.*?)```", page.read_text(), re.DOTALL)


def write_corpus(directory):
    """Create `directory` with 20 short documents, one per file."""
    Path(directory).mkdir(parents=True)
    for index, document in enumerate(make_documents(20, lengths=(4, 8))):
        Path(directory, f"{index}.txt").write_text(" ".join(document))


def run_documented_command(command_line):
    """Run the `bertjob` command `command_line`, with `pretrain` limited to a few steps and BERT-large made tiny."""
    program, *arguments = shlex.split(command_line)
    assert program == "bertjob"
    if arguments[0] == "pretrain":
        arguments += SHORT_RUN_OPTIONS
        if "bert_large" in arguments:
            arguments += TINY_MODEL_OPTIONS
    run_cli(*arguments, status=75 if "--stop-at-step" in arguments else 0)


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.stem)
def test_documented_commands_succeed(page, monkeypatch):
    monkeypatch.setattr("bertjob.runner.dry_run.TIMED_SECONDS", 0)
    for directory in ("my_texts", "data/corpus"):
        write_corpus(directory)
    for file_name, food in {"train.tsv": "bread", "dev.tsv": "cheese"}.items():
        Path(file_name).write_text(f"it is the finest {food} in town\t1\nthe {food} is bad\t0\n" * 2)
    for language, code in read_code_blocks(page):
        if language == "python":
            Path("script.py").write_text(code)
            Process(sys.executable, "script.py").wait_for_exit()
        else:
            for command_line in code.splitlines():
                run_documented_command(command_line)


def test_reference_page_is_up_to_date():
    assert (ROOT / "docs/reference.md").read_text() == build_reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    links = re.findall(r"]\(([\w./-]+)\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_trains_outside_the_checkout(install_method, tmp_path):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "tests", "__pycache__"))
    pip_command = sys.executable, "-m", "pip"
    if install_method == "wheel":
        Process(*pip_command, "wheel", "--no-deps", "./source").wait_for_exit()
        [requirement] = Path().glob("*.whl")
    else:
        for git_arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
            Process("git", *git_arguments.split(), cwd="source").wait_for_exit()
        requirement = f"git+{(tmp_path / 'source').as_uri()}"
    Process(sys.executable, "-m", "venv", "--without-pip", "env").wait_for_exit()
    Process(*pip_command, "--python", "env/bin/python", "install", "--no-deps", requirement).wait_for_exit()
    shutil.rmtree("source")
    # This exposes the dependencies but not the editable install: Python ignores the .pth files inside a directory that
    # a .pth file adds.
    [site_packages] = Path("env").glob("lib/*/site-packages")
    dependency_directories = [path for path in sys.path if path.endswith("site-packages")]
    (site_packages / "dependencies.pth").write_text("\n".join(dependency_directories))
    write_corpus("texts")
    offline_environment = {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "empty-hub-cache"}
    for command in ("init texts --output job.json", "pretrain job.json", "report runs/texts"):
        Process("env/bin/bertjob", *command.split(), env=offline_environment).wait_for_exit()
    assert Path("runs/texts/model/model.safetensors").exists()
    assert '"hidden_size": 1024' in Process("env/bin/bertjob", "jobs", "bert_large").wait_for_exit()
