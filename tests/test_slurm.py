"""The batch scripts and sweeps on a real SLURM."""

import tempfile
from pathlib import Path

import pytest
import torch
import yaml

import dist_dro as dro
from tests.cluster import Cluster
from tests.commands import SHORT, train, wait_until, weights_of
from tests.reference import relative_error

EXACT = [*SHORT, "--dtype=float64"]
PACED = [*EXACT, "--epochs=40", "--optimizer=tests.faults.Paced"]
LIMITS = {
    "warned": ["--signal=USR1@20", "slurm/many_nodes.sbatch", *PACED],
    # No warning comes, only the TERM at the limit itself.
    "unwarned": ["--signal=URG@1", "slurm/one_node.sbatch", *PACED],
}


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as folder:  # short, as a socket's path must be
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(scope="module", autouse=True)
def overtime(cluster, tmp_path_factory):
    """Jobs that outlast their limit. The shortest is a minute, so they run during the other tests."""
    folder = tmp_path_factory.mktemp("overtime")
    for name, arguments in LIMITS.items():
        (folder / f"{name}.slow").touch()
        options = ["--time=1", "--job-name", name, "--output", folder / f"{name}.log"]
        environment = {"RANKS_PER_NODE": 1, "PACED_WHILE": folder / f"{name}.slow", "CUDA_VISIBLE_DEVICES": -1}
        cluster.output("sbatch", *options, *arguments, "--out", folder / name, **environment)
    return folder


def wait_for_the_end(cluster, name):
    wait_until(lambda: not cluster.jobs(name), timeout=400, pause=0.5)


@pytest.mark.parametrize(("script", "mesh"), [("many_nodes", "2 x 2"), ("one_node", "1 x 2")])
def test_a_job_of_several_ranks_matches_one_process(cluster, tmp_path, script, mesh):
    out, log = tmp_path / "it's $HOME", tmp_path / "log"
    job = [f"slurm/{script}.sbatch", *EXACT, "--sample_shards=2", "--out", out]
    cluster.output("sbatch", "--wait", "--output", log, *job, RANKS_PER_NODE=2, CUDA_VISIBLE_DEVICES=-1)
    assert f"Mesh: {mesh}" in log.read_text()
    assert relative_error(weights_of(dro.load(out)), weights_of(train(tmp_path / "alone", *EXACT))) < 1e-9


def test_the_array_script_runs_one_seed_in_each_task(cluster, tmp_path):
    cluster.output("sbatch", "--wait", "--array=1-2", "-o", tmp_path / "%a.log", "slurm/array.sbatch", tmp_path, *SHORT)
    assert [dro.load(tmp_path / f"seed={seed}").config["seed"] for seed in (1, 2)] == [1, 2]


def write_sweep(folder, **values):
    fixed = {"epochs": 1, "data": "Diabetes", "objective": "ERM", "optimizer": "SGD", "evaluation.samples": 2}
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"set": fixed, **values}))
    return ["dist-dro", "sweep", folder / "sweep.yaml"]


def test_a_sweep_of_twelve_runs_reports_the_one_that_fails(cluster, tmp_path):
    out, rates = tmp_path / "a 'b' \"c\" $(touch d) 100%j #e", [*(0.001 * k for k in range(1, 12)), 1e12]
    options = {"job_name": "twelve", "time": "10:00", "runs_per_job": 2, "max_concurrent": 2, "comment": "it's $1 #2"}
    sweep = write_sweep(tmp_path, out=str(out), grid={"optimizer.lr": rates}, slurm=options)
    assert cluster.output(*sweep).count("6 runs in 3 tasks") == 2  # the cluster's arrays hold 3
    assert set(cluster.output("squeue", "-h", "--name=twelve", "-o", "%k").splitlines()) == {"it's $1 #2"}
    assert "Submitted" not in cluster.run(*sweep).stdout
    at_once = []
    wait_until(
        lambda: at_once.append((jobs := cluster.jobs("twelve")).count("RUNNING")) or not jobs, timeout=400, pause=0.5
    )
    assert max(at_once) == 2
    table = cluster.output(*sweep, "--status")
    assert "11 done, 1 failed" in table
    assert "failed    the loss is NaN or infinite" in table
    assert len(list(out.glob("slurm-*_?.log"))) == 6
    assert "1 runs in 1 tasks" in cluster.output(*sweep)
    wait_for_the_end(cluster, "twelve")


def test_a_sweeps_task_is_requeued_on_a_warning_but_not_when_cancelled(cluster, tmp_path):
    (slow := tmp_path / "slow").touch()
    fixed = {"epochs": 100, "objective": "ERM", "optimizer": "tests.faults.Paced", "sample_shards": 2}
    launch = ["--config_file", "launch/cpu.yaml"]
    sweep = write_sweep(
        tmp_path, out=str(tmp_path / "packed"), set=fixed, seeds=2, launch=launch, slurm={"runs_per_job": 2}
    )
    cluster.output(*sweep, PACED_WHILE=slow)
    run = tmp_path / "packed" / "seed=0"
    wait_until((run / "tensorboard").exists)
    assert "1 running, 1 pending" in cluster.output(*sweep, "--status")
    cluster.output("scancel", "--signal=USR1", (run / "sweep" / "job.txt").read_text())
    wait_until(lambda: "Resuming after" in (run / "sweep" / "train.log").read_text())
    cluster.output("scancel", "--name=packed")
    wait_for_the_end(cluster, "packed")
    assert (run / "sweep" / "train.log").read_text().count("Stopped and saved") == 2
    assert "ended before this run did" in cluster.output(*sweep, "--status")


def test_jobs_stopped_by_their_time_limit_are_requeued_and_end_as_uninterrupted_ones(cluster, overtime, tmp_path):
    for name in LIMITS:
        wait_until(lambda name=name: "Resuming after" in (overtime / f"{name}.log").read_text(), timeout=300)
        (overtime / f"{name}.slow").unlink()
    for name in LIMITS:
        wait_for_the_end(cluster, name)
    expected = weights_of(train(tmp_path, *PACED))
    assert "DUE TO TIME LIMIT" in (overtime / "unwarned.log").read_text()
    assert torch.equal(weights_of(dro.load(overtime / "unwarned")), expected)
    assert relative_error(weights_of(dro.load(overtime / "warned")), expected) < 1e-9
