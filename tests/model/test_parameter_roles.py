"""The roles of BERT's parameters, which select their optimizer group."""

from reference_model import build_packed_model, build_small_model

from bertjob.model.parameters import ParameterRole

EMBEDDING_TABLES = ["word_embeddings", "position_embeddings", "token_type_embeddings"]
HEAD_LINEAR_MODULES = ["bert.pooler.dense", "cls.predictions.transform.dense", "cls.seq_relationship"]
LAYER_LINEAR_MODULES = [
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    *("intermediate.dense", "output.dense"),
]


def test_every_bert_parameter_has_the_expected_role():
    layer_count = 2
    model = build_small_model(layers=layer_count)
    linear_modules = HEAD_LINEAR_MODULES + [
        f"bert.encoder.layer.{index}.{module}" for index in range(layer_count) for module in LAYER_LINEAR_MODULES
    ]
    expected = {
        name: ParameterRole.VECTOR for name, _ in model.named_parameters() if "bias" in name or "LayerNorm" in name
    }
    expected |= {f"bert.embeddings.{table}.weight": ParameterRole.EMBEDDING for table in EMBEDDING_TABLES}
    expected |= {f"{module}.weight": ParameterRole.MATRIX for module in linear_modules}
    fused_parameters = build_packed_model(model).fused_parameters
    assert {name: fused.role for fused in fused_parameters for name in fused.lengths} == expected
    # Each parameter occurs exactly once, including the tied decoder weight and bias.
    names = [name for fused in fused_parameters for name in fused.lengths]
    assert sorted(names) == sorted(name for name, _ in model.named_parameters())
