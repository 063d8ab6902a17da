import pytest
import torch

import instep
from support import launch_by


def test_each_tensor_group_may_export_a_model_of_its_own():
    def work():
        mesh = instep.Mesh(fold=2, tensor=2)
        layer = instep.nn.RowParallelLinear(4, 2, group=mesh["tensor"], device="xla")
        layer.bias.data.fill_(mesh["fold"].rank)
        return instep.full_state_dict(layer)["bias"].tolist()

    assert launch_by("threads", work, replicas=4) == [[0, 0], [0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize(("axis", "shard"), [("tensor", None), ("data", "parameters")])
def test_save_pretrained_takes_whole_weights_and_refuses_shards(tmp_path, axis, shard):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11, n_positions=4)
    plain = transformers.GPT2LMHeadModel(config)

    def work(model):
        instep.parallelize(model, instep.Mesh(**{axis: 2}), shard=shard)
        with pytest.raises(ValueError, match="full_state_dict"):
            model.save_pretrained(tmp_path)
        weights = instep.full_state_dict(model)
        if instep.ordinal() == 0:
            model.save_pretrained(tmp_path, state_dict=weights)

    launch_by("threads", work, plain, replicas=2)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)
