"""Saves a small GPT-2 and a tokenizer of bytes, for a machine with no network: `... FOLDER`."""

import sys

import tokenizers
import transformers

alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, []))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(sys.argv[1])
sizes = {"vocab_size": len(alphabet), "n_layer": 2, "n_embd": 128, "n_head": 2}
config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
transformers.GPT2LMHeadModel(config).save_pretrained(sys.argv[1])
