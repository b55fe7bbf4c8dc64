"""Resolution of a job's phases."""

from support import resolve_job_file

from bertjob.config.phases import resolve_phases


def test_phases_inherit_settings_and_partition_steps(write_job_file):
    phases = [{"share": 0.9}, {"share": 0.1, "max_seq_length": 512, "global_batch_size": 3}]
    job = resolve_job_file(write_job_file({"phases": phases, "training.total_training_steps": 100}))
    first, second = resolve_phases(job)
    assert (first.steps, first.max_seq_length, first.global_batch_size) == (range(90), 48, 7)
    assert (second.steps, second.max_seq_length, second.global_batch_size) == (range(90, 100), 512, 3)
    assert first.schedule_steps == second.schedule_steps == range(100)
