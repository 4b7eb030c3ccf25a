"""Write a tiny random Qwen3 with a byte tokenizer, and chats for it, into the folder given.

It imports neither torch nor transformers, which would take ten times as long as the rest.
"""

import json
import sys
from pathlib import Path

import numpy
import pyarrow.parquet
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY, HIDDEN, INNER, LAYERS, HEADS, GROUPS, HEAD = 384, 64, 128, 2, 4, 2, 16
PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LAYER_SHAPES = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
    "self_attn.k_proj": (GROUPS * HEAD, HIDDEN),
    "self_attn.v_proj": (GROUPS * HEAD, HIDDEN),
    "self_attn.q_norm": (HEAD,),
    "self_attn.k_norm": (HEAD,),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}


def write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([PAD, START, END])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    config |= {"pad_token": PAD, "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def write_model(folder, end_token, dice):
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": GROUPS,
        "head_dim": HEAD,
        "max_position_embeddings": 256,
        "eos_token_id": end_token,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, HIDDEN))
    shapes["model.norm"] = (HIDDEN,)
    for layer in range(LAYERS):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in LAYER_SHAPES.items()}
    weights = {
        f"{name}.weight": dice.normal("norm" in name, 0.02, shape).astype("float32")
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def write_chats(folder, dice):
    chats = [
        [{"role": "user", "content": f"{a}+{b}"}, {"role": "assistant", "content": f"{a + b}"}]
        for a, b in dice.integers(99, size=(64, 2))
    ]
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), folder / "chats.parquet")


if __name__ == "__main__":
    folder, dice = Path(sys.argv[1]), numpy.random.default_rng(0)
    (model := folder / "model").mkdir(parents=True)
    write_model(model, write_tokenizer(model).token_to_id(END), dice)
    write_chats(folder, dice)
