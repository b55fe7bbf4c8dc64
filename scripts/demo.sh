#!/usr/bin/env bash
# Trains a small BERT on generated text, into runs/demo. After the installation it needs no network.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

[[ -f runs/demo-data/corpus/chronicles.txt ]] || python scripts/make_corpus.py runs/demo-data/corpus/chronicles.txt
[[ -d runs/demo-data/tokenizer ]] || bertjob vocab runs/demo-data/corpus --output runs/demo-data/tokenizer --size 600
bertjob pretrain job_configs/demo.json --path runs/demo-data "$@"
bertjob report runs/demo --output runs/demo.html
python - <<'PYTHON'
from transformers import logging, pipeline

logging.set_verbosity_error()
logging.disable_progress_bar()
fill = pipeline("fill-mask", "runs/demo/model")
for text in ("A baker cannot work without [MASK].", "On Monday the [MASK] walks to the river with five boots."):
    print(text, "->", fill(text)[0]["token_str"])
PYTHON
