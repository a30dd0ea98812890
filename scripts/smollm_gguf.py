"""Write SmolLM2-360M-Instruct in llama.cpp's format: python scripts/smollm_gguf.py OUT.gguf

It needs `pip install gguf`. The matrices are rounded to 8 bits, which makes a file of 390 MB.
"""

import json
import sys
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

MODEL, ROUNDED = "HuggingFaceTB/SmolLM2-360M-Instruct", gguf.GGMLQuantizationType.Q8_0
TEXTS = ["config.json", "tokenizer.json", "tokenizer_config.json"]

folder = Path(snapshot_download(MODEL, allow_patterns=[*TEXTS, "model.safetensors"]))
config, tokenizer, chat = (json.loads((folder / name).read_bytes()) for name in TEXTS)
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

ids, special = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
tokens, kinds = sorted(ids, key=ids.get), gguf.TokenType
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in tokens])
writer.add_token_merges(tokenizer["model"]["merges"])
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_add_bos_token(False)
writer.add_chat_template(chat["chat_template"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, tensor in load_file(folder / "model.safetensors").items():
    weight, theirs = tensor.float().numpy(), names.get_name(name, try_suffixes=[".weight"])
    if n := heads.get(name.split(".")[-2]):
        # transformers rotates the two halves of a head together, and llama.cpp its neighbours.
        weight = weight.reshape(n, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    if weight.ndim == 2:
        writer.add_tensor(theirs, gguf.quants.quantize(weight, ROUNDED), raw_dtype=ROUNDED)
    else:
        writer.add_tensor(theirs, weight)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
