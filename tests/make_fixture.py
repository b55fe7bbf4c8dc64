"""Write a stopped run and its token store in the current formats. Usage: make_fixture.py OUTPUT_DIRECTORY"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from make_corpus import as_bert_text, make_documents
from support import BERTJOB_COMMAND, FP32_NO_DROPOUT, read_metrics, write_job

# Checkpoints record their job's absolute paths, so use one that reveals nothing about the machine.
WORKING_DIRECTORY = Path("/tmp/bertjob-fixture")
MODEL_CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "max_position_embeddings": 48}


def main(output_directory):
    """Write the fixture to `output_directory`, with the last metrics of an uninterrupted run in `expected.json`."""
    WORKING_DIRECTORY.mkdir()
    os.chdir(WORKING_DIRECTORY)
    text = as_bert_text(make_documents(12, lengths=(4, 8)))
    Path("corpus.txt").write_text(text)
    tokens = sorted(set(re.findall(r"\w+|\S", text.lower())))
    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tokens]))
    model_changes = {f"bert_model_config.{key}": value for key, value in MODEL_CONFIG.items()}
    write_job(Path("job.json"), "corpus.txt", "vocab.txt", FP32_NO_DROPOUT | model_changes)
    command = [*BERTJOB_COMMAND, "pretrain", "job.json", "--device=cpu"]
    subprocess.run([*command, "--output-dir=uninterrupted"], check=True)
    subprocess.run([*command, "--output-dir=run", "--stop-at-step=3"])
    Path("expected.json").write_text(json.dumps(read_metrics("uninterrupted")[-1]) + "\n")
    transient_files = shutil.ignore_patterns("uninterrupted", "logs", "digests", "parts-*", "*.lock", ".owner")
    shutil.copytree(WORKING_DIRECTORY, output_directory, ignore=transient_files)
    shutil.rmtree(WORKING_DIRECTORY)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
