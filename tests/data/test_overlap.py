"""No passage of the validation text is in the training text."""

import pytest
import shards
from random_corpus import (
    RandomText,
    collect_ngrams,
    inspect_segments,
    join_sentences,
    prepare_job_corpus,
    prepare_report,
    read_spans,
    write_documents,
    write_random_job,
)
from support import run_expecting_input_error

from bertjob.data import blocks, overlap
from bertjob.data.sampler import sample_training_tokens

PASSAGE_LENGTH = 13


def explicit_validation(documents, layout="blank_lines"):
    return {f"validation.{key}": value for key, value in write_documents("valid.txt", documents, layout).items()}


def copy_with_changes(rng, document):
    """Return a document that contains much of `document`: a twin, a quotation, or another division into sentences."""
    token_ids = list(join_sentences(document))
    match rng.randrange(4):
        case 0:
            return [*document[:-1], rng.make_sentence()]
        case 1:
            return [rng.make_sentence(), *rng.sample(document, 2), *rng.make_documents(1)[0]]
        case 2:
            return [rng.make_sentence() + token_ids[3:23] + rng.make_sentence(100, 200)]
        case _:
            return [token_ids[start : start + 7] for start in range(0, len(token_ids), 7)] + [rng.make_sentence()]


@pytest.mark.parametrize("seed", range(8))
def test_no_validation_passage_is_in_training(write_job_file, monkeypatch, seed):
    monkeypatch.setattr(blocks, "MAX_BLOCK_TOKENS", 900)
    monkeypatch.setattr(overlap, "SCAN_TOKEN_COUNT", 257)
    monkeypatch.setattr(overlap, "MAX_CACHED_MATCHES", 500)
    rng = RandomText(seed)
    originals, unrelated = rng.make_documents(120), rng.make_documents(100)
    copies = [copy_with_changes(rng, document) for document in originals for _ in range(2)]
    datasets = {
        "first": write_documents("first.txt", originals + unrelated, rng.choice(["blank_lines", "line"])),
        "second": write_documents("second.txt", copies, rng.choice(["blank_lines", "line", "file"])),
    }
    overrides = {"data.next_sentence": seed % 4 < 2} | (explicit_validation(originals[:10]) if seed % 2 else {})
    job_path = write_random_job(write_job_file, datasets, overrides)
    corpus = prepare_job_corpus(job_path)
    training, validation = read_spans(corpus.training), read_spans(corpus.validation)
    validation_passages = collect_ngrams(validation, PASSAGE_LENGTH)
    assert validation_passages and validation_passages.isdisjoint(collect_ngrams(training, PASSAGE_LENGTH))
    for sentence in {tuple(sentence) for document in originals for sentence in document} & set(validation):
        assert sentence not in collect_ngrams(training, len(sentence))
    assert sum(map(len, training)) > 0.8 * sum(len(split.store.tokens) for split in corpus.training)

    # Examples neither restore what was cut nor join the text around a cut.
    training_trigrams = collect_ngrams(training, 3)
    assert collect_ngrams(inspect_segments(job_path, 600, "train"), 3) <= training_trigrams
    assert collect_ngrams(inspect_segments(job_path, 100, "validation"), 3) <= collect_ngrams(validation, 3)
    sample = tuple(sample_training_tokens(corpus, 1_000_000).tolist())
    assert validation_passages.isdisjoint(collect_ngrams([sample], PASSAGE_LENGTH))


def test_validation_documents_are_removed_from_a_dataset_of_lines(write_job_file):
    rng = RandomText(0)
    documents = [[rng.make_sentence(5, 9), rng.make_sentence(5, 9)] for _ in range(40)]
    datasets = {"text": write_documents("all.txt", documents, "line")}
    corpus = prepare_job_corpus(write_random_job(write_job_file, datasets, explicit_validation(documents[:4])))
    assert read_spans(corpus.training) == [tuple(sentence) for document in documents[4:] for sentence in document]
    assert corpus.statistics["training"][0]["dropped"] == {
        "documents that overlap the validation text": 8,
        "tokens that overlap the validation text": sum(len(join_sentences(document)) for document in documents[:4]),
    }


def test_quoted_sentence_is_cut_and_its_document_counts_once(write_job_file):
    documents = RandomText(0).make_documents(20, 6, 6)
    datasets = {"text": write_documents("train.txt", documents)}
    job_path = write_random_job(write_job_file, datasets, explicit_validation([[documents[0][2]]]))
    expected_spans = [documents[0][:2], documents[0][3:], *documents[1:]]
    assert read_spans(prepare_job_corpus(job_path).training) == list(map(join_sentences, expected_spans))
    statistics = prepare_report(job_path)["datasets"]["text"]
    assert (statistics["documents"], statistics["sentences"]) == (20, 119)


@pytest.mark.parametrize("version_count", [2, 14])
def test_twins_of_validation_documents_are_dropped(write_job_file, version_count):
    rng = RandomText(1)
    bodies = rng.make_documents(40, 2, 2)
    last_lines = [rng.make_sentence(3, 6) for _ in range(version_count)]
    documents = [[*body, last_line] for last_line in last_lines for body in bodies]
    corpus = prepare_job_corpus(write_random_job(write_job_file, {"text": write_documents("near.txt", documents)}))
    training = read_spans(corpus.training)
    assert set(training) < set(map(join_sentences, documents)) and len(training) > 0.6 * len(documents)
    assert collect_ngrams(read_spans(corpus.validation), 8).isdisjoint(collect_ngrams(training, 8))


def test_text_that_is_repeated_in_many_arrangements_is_not_boilerplate(write_job_file):
    rng = RandomText(2)
    sentences = [rng.make_sentence(30, 40) for _ in range(300)]
    arranged = [sentence for _ in range(13) for sentence in rng.sample(sentences, len(sentences))]
    documents = [arranged[start : start + 5] for start in range(0, len(arranged), 5)]
    corpus = prepare_job_corpus(write_random_job(write_job_file, {"text": write_documents("text.txt", documents)}))
    training_passages = collect_ngrams(read_spans(corpus.training), PASSAGE_LENGTH)
    assert training_passages.isdisjoint(collect_ngrams(read_spans(corpus.validation), PASSAGE_LENGTH))


def test_boilerplate_is_trained_on_and_not_scored(write_job_file):
    rng = RandomText(3)
    footer = [rng.make_sentence(30, 30), rng.make_sentence(30, 30)]
    documents = [document + footer for document in rng.make_documents(100)]
    corpus = prepare_job_corpus(write_random_job(write_job_file, {"text": write_documents("text.txt", documents)}))
    training, validation = read_spans(corpus.training), read_spans(corpus.validation)
    assert set(training) < set(map(join_sentences, documents)) and len(training) > 90
    assert validation and collect_ngrams(validation, 5).isdisjoint(collect_ngrams(training, 5))


def test_common_short_phrase_is_not_cut(write_job_file):
    rng = RandomText(4)
    phrase = rng.make_sentence(6, 6)
    documents = [[*document[:2], phrase, *document[2:]] for document in rng.make_documents(41)]
    datasets = {"text": write_documents("text.txt", documents[1:])}
    corpus = prepare_job_corpus(write_random_job(write_job_file, datasets, explicit_validation(documents[:1])))
    assert read_spans(corpus.training) == list(map(join_sentences, documents[1:]))


@pytest.mark.parametrize(("document_count", "sentence_count"), [(20, 6), (5, 6), (1, 130)])
def test_corpus_of_a_few_distinct_sentences_stays_trainable(write_job_file, document_count, sentence_count):
    rng = RandomText(5)
    sentences = [rng.make_sentence(9, 13) for _ in range(6)]
    documents = [rng.choices(sentences, k=sentence_count) for _ in range(document_count)]
    report = prepare_report(write_random_job(write_job_file, {"text": write_documents("text.txt", documents)}))
    assert report["datasets"]["text"]["tokens"] > 0.25 * sum(len(join_sentences(document)) for document in documents)


def test_pretokenized_pair_that_shares_a_segment_is_dropped_whole(write_job_file):
    rng = RandomText(6)
    pairs = [(rng.make_sentence(), rng.make_sentence(), index % 2) for index in range(30)]
    validation_pairs = [(rng.make_sentence(), pairs[0][0], 1)]
    for path, shard_pairs in {"train.bin": pairs, "valid.bin": validation_pairs}.items():
        word_pairs = [
            ([f"w{token_id}" for token_id in first], [f"w{token_id}" for token_id in second], label)
            for first, second, label in shard_pairs
        ]
        shards.write_azureml(path, word_pairs)
    job_path = write_random_job(write_job_file, {"text": "train.bin"}, {"validation.path": "valid.bin"})
    assert read_spans(prepare_job_corpus(job_path).training) == [join_sentences(pair[:2]) for pair in pairs[1:]]


def test_dataset_that_only_overlaps_the_validation_text_is_rejected(write_job_file):
    documents = RandomText(7).make_documents(20)
    datasets = {"text": write_documents("text.txt", documents, "line")}
    message = run_expecting_input_error(
        "prepare", write_random_job(write_job_file, datasets, explicit_validation(documents))
    )
    assert "Every document of text is also a validation document or overlaps one" in message
    assert "validation.path" in message
