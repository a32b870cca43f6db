import json

import pytest

from corkage.tasks.model_folder import read_config


@pytest.mark.parametrize(
    ("config", "positions"),
    [
        ({}, None),
        ({"max_position_embeddings": -1}, None),
        ({"max_position_embeddings": 32, "n_positions": 64}, 32),
        ({"max_position_embeddings": None, "n_positions": 64}, 64),
        ({"max_seq_len": 48, "pad_token_id": [1, 2]}, 48),
        ({"model_type": "roberta", "max_position_embeddings": 514}, 512),
        ({"model_type": "roberta", "max_position_embeddings": 514, "pad_token_id": 0}, 513),
        ({"model_type": "roberta"}, None),
    ],
)
def test_every_task_reads_the_positions_by_one_rule(tmp_path, config, positions):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_config(tmp_path).positions == positions
