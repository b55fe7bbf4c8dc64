"""`bertjob benchmark`."""

from support import run_cli


def test_benchmark_reports_step_time_ratios(corpus_file, vocab_file):
    options = "--model=tiny", "--length=32", "--batch=2", "--against=stock", "--json"
    result = run_cli("benchmark", corpus_file, "--tokenizer", vocab_file, *options).parse_json()
    bertjob_metrics, stock_metrics = result["contenders"].values()
    assert stock_metrics["ratio"] == stock_metrics["seconds_per_step"] / bertjob_metrics["seconds_per_step"]
