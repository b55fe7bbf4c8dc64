"""Initialization from corpus statistics."""

import numpy as np
import torch
from make_corpus import as_bert_text
from reference_model import build_small_model
from support import DOCUMENTS, NO_DROPOUT, read_metrics, run_cli
from transformers import BertForPreTraining

from bertjob.data.tokenizer import load_tokenizer
from bertjob.model.initialization import initialize_from_corpus


def test_initialized_heads_attend_to_neighbors_and_related_embeddings_are_similar(vocab_file):
    tokenizer = load_tokenizer(str(vocab_file)).transformers_tokenizer
    token_ids = np.array(tokenizer.encode(as_bert_text(DOCUMENTS)))
    config = build_small_model().config
    config.update(dict(vocab_size=len(tokenizer), hidden_size=256, num_attention_heads=4, _attn_implementation="eager"))
    model = BertForPreTraining(config)
    initialize_from_corpus(model, token_ids)
    probabilities = model(torch.tensor(token_ids[None, :64]), output_attentions=True).attentions[0][0]
    attended_offsets = probabilities.argmax(-1) - torch.arange(64)  # [heads, queries]
    assert attended_offsets[:, 2:-2].unique(dim=1).flatten().tolist() == [-1, 1, -2, 2]
    token_embeddings = model.bert.embeddings.word_embeddings.weight
    two, seven, flour = token_embeddings[tokenizer.convert_tokens_to_ids(["two", "seven", "flour"])]
    assert two @ seven > two @ flour + 0.5


def test_fast_recipe_reaches_lower_mlm_loss_than_2018_recipe(write_job_file):
    changes = {
        "training.total_training_steps": 100,
        "training.validation_steps": 100,
        "bert_model_config.hidden_size": 64,
    }
    for recipe in ("2018", "fast"):
        run_cli("pretrain", write_job_file(changes, NO_DROPOUT, {"recipe": recipe}), "--output-dir", recipe)
    assert read_metrics("fast")[-1]["mlm_loss"] < read_metrics("2018")[-1]["mlm_loss"] - 0.5
