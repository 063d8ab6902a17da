"""A tiny model of each architecture that the libraries ship, with random weights and inputs."""

import inspect
from functools import partial

import torch
import transformers
from transformers.models.auto import modeling_auto

WORDS, LENGTH, IMAGE = 211, 19, 64
MOST_PARAMETERS = 60_000_000

# Each size, and the names that configs have for it.
SIZES = {
    64: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim d_embed
        word_embed_proj_dim input_embedding_size output_embedding_size attention_hidden_size
        lru_width true_hidden_size intra_bottleneck_size pooler_hidden_size
        cross_attention_hidden_size image_size""",
    128: "mamba_d_ssm",
    96: """intermediate_size n_inner ffn_dim d_ff dff ffn_hidden_size hidden_dim d_inner dim_ff
        decoder_ffn_dim encoder_ffn_dim feed_forward_size intermediate_size_mlp
        dense_intermediate_size shared_intermediate_size shared_expert_intermediate_size
        moe_shared_expert_intermediate_size""",
    32: """moe_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank mamba_d_head""",
    16: """head_dim d_head d_kv kv_channels attention_head_size v_head_dim linear_key_head_dim
        linear_value_head_dim qk_head_dim hidden_size_per_layer_input""",
    8: """rotary_dim qk_rope_head_dim qk_nope_head_dim sliding_window attention_chunk_size
        window_size chunk_size mamba_chunk_size state_size mamba_d_state ssm_state_size num_experts
        num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        linear_num_key_heads linear_num_value_heads mamba_n_heads swa_num_attention_heads
        swa_num_key_value_heads""",
    2: "num_experts_per_tok moe_k moe_topk index_num_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
    WORDS: "vocab_size vocab_size_per_layer_input",
}
DEPTHS = """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
    num_decoder_layers num_encoder_layers"""


# Sizes that some configs leave for the user to give.
UNSET = """head_dim num_key_value_heads n_routed_experts n_shared_experts num_experts_per_tok
    n_group topk_group vocab_size"""
# What an architecture needs besides, if it is to be small and to train.
EXTRAS = {
    "bailing_hybrid": {"n_group": 2},
    "cpmant": {"init_std": 0.02},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
             "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96}},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "efficientnet": {"width_coefficient": 0.5, "depth_coefficient": 0.5, "hidden_dim": 640},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 96},
    "levit": {"architectures": ["LevitForImageClassification"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "luke": {"entity_vocab_size": WORDS},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16,
                       "indexer_budget": 8, "indexer_compress_ratio": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "hybrid_layer_ids": [1, 3],
               "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip
EXTRAS |= {kind: {"decoder_start_token_id": 0} for kind in ("t5", "longt5", "switch_transformers")}


def _changes(config, depth, sizes):
    """What makes it small, and takes chance out of it."""
    changes = {}
    for key, value in vars(config).items():
        number = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(value, transformers.PretrainedConfig):
            changes[key] = {"model_type": value.model_type} | _changes(value, depth, sizes)
        elif isinstance(number, float) and any(x in key for x in ("drop", "jitter", "noise")):
            changes[key] = 0.0 if number is value else [0.0] * len(value)
        elif key == "use_cache":
            changes[key] = False
        elif key in sizes and (
            key in UNSET.split() if value is None else type(value) is int and value > 0
        ):
            changes[key] = sizes[key]
        elif type(value) is not int:
            continue
        elif key in DEPTHS.split():
            changes[key] = min(depth, value)
        elif key.endswith(("token_id", "_index")) and value >= WORDS and "vocab_size" in sizes:
            changes[key] = 1 + value % 7
    return changes | EXTRAS.get(config.model_type, {})


def _configs(kind):
    """Ways to make it small, the best first. Some tie their sizes or layers together."""
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    default = transformers.AutoConfig.for_model(kind)
    if any(hasattr(x, "qk_rope_head_dim") for x in (default, *vars(default).values())):
        sizes |= {"head_dim": sizes["qk_rope_head_dim"]}
    elif "mamba" in kind:
        sizes |= {"head_dim": 32}
    for depth, chosen in (
        *((depth, sizes | {"num_key_value_heads": n}) for depth in (4, 100) for n in (2, 4)),
        (2, {"vocab_size": WORDS, "image_size": IMAGE}),
        (2, {}),
    ):
        yield partial(transformers.AutoConfig.for_model, kind, **_changes(default, depth, chosen))


def _text(model):
    tokens = torch.randint(10, WORDS, (2, LENGTH))
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 5]])).long()
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(mask == 0, -100)}
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    return batch | ({"attention_mask": mask} if takes_mask else {})


def _images(model):
    size = getattr(model.config, "image_size", IMAGE)
    sizes = (size, size) if isinstance(size, int) else (IMAGE, IMAGE)
    batch = {"pixel_values": torch.randn(4, 3, *sizes), "labels": torch.randint(2, (4,))}
    return {
        key: x for key, x in batch.items() if key in inspect.signature(model.forward).parameters
    }


def _from_config(task, draw, make_config):
    def make():
        return getattr(transformers, f"AutoModelFor{task}").from_config(
            make_config(), dtype=torch.float32
        )

    with torch.device("meta"):
        if (count := make().num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    model = make()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model, partial(draw, model)


def _of_transformers(task, draw, kind):
    return [partial(_from_config, task, draw, config) for config in _configs(kind)]


def _of_diffusers(name, options, shapes):
    def build():
        import diffusers

        def draw():
            batch = {key: torch.randn(shape) for key, shape in shapes.items()}
            return batch | ({} if "Autoencoder" in name else {"timestep": torch.tensor([3, 700])})

        return getattr(diffusers, name)(**options), draw

    return [build]


_BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
_DIFFUSERS = {
    "UNet2DModel": (
        _BLOCKS | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
                   "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        {"sample": (2, 3, 16, 16)},
    ),
    "UNet2DConditionModel": (
        _BLOCKS | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
                   "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
                   "cross_attention_dim": 24},
        {"sample": (2, 4, 16, 16), "encoder_hidden_states": (2, 7, 24)},
    ),
    "UNet1DModel": ({"extra_in_channels": 64}, {"sample": (2, 2, 64)}),
    "AutoencoderKL": (
        _BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2,
                   "up_block_types": ("UpDecoderBlock2D",) * 2},
        {"sample": (2, 3, 16, 16)},
    ),
    "PixArtTransformer2DModel": (
        _HEADS | {"cross_attention_dim": 32},
        {"hidden_states": (2, 4, 8, 8), "encoder_hidden_states": (2, 7, 32)},
    ),
    "SD3Transformer2DModel": (
        _HEADS | {"joint_attention_dim": 24, "caption_projection_dim": 32,
                  "pooled_projection_dim": 8},
        {"hidden_states": (2, 16, 8, 8), "encoder_hidden_states": (2, 7, 24),
         "pooled_projections": (2, 8)},
    ),
}  # fmt: skip


def _family(task, table, draw):
    return {kind: partial(_of_transformers, task, draw, kind) for kind in table}


# For each family and architecture, a function that lists ways to build it. Each way returns a model
# and a function that draws a batch.
FAMILIES = {
    "causal": _family("CausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, _text),
    "masked": _family("MaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, _text),
    "seq2seq": _family(
        "Seq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, _text
    ),
    "vision": _family(
        "ImageClassification", modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, _images
    ),
    "diffusion": {name: partial(_of_diffusers, name, *each) for name, each in _DIFFUSERS.items()},
}
