"""The keys of a config that its family does not read: which are harmless, and which are not."""

import re
from collections.abc import Collection, Iterator

from schedules.keys import Flaw
from simulator.scenario.huggingface.settings import SETTINGS, SIZES, Config, ConfigError, Keys
from simulator.scenario.huggingface.shape import LETTERS, Settings, layer_kinds
from simulator.scenario.huggingface.table import Family

# Parts of the names of keys that change neither the weights nor the work by a noticeable amount.
_HARMLESS = re.compile(
    r"""
    ^_ | ^is_\w+_config$ | ^architectures$ | ^auto_map$ | model_type$ | ^transformers | ^unsloth
    | _version$ | token_id | token_index | tokenizer | label | ^task_specific | ^summary_
    | (^|\.)(output_(att|hid|rou|past) | return_dict) | ^problem_type | ^torchscript
    | dtype | bfloat16 | fp32 | upcast | cache | ^is_decoder$ | ^init | _init | _plan$
    | ^(max|min)_length | ^do_sample | ^top_[kp]$ | ^num_beam | ^num_return | logits_to_keep
    | _penalty$ | temperature | ^typical_p | ^use_mtp | routing_bias | ^use_grouped_topk
    | eps(ilon)?$ | dropout | drop$ | _act$ | activation | ^afn$ | _fn$ | softcap | clip_qkv
    | rope_(?!head) | rotary | alibi | ^(max_)?seq(uence)?_len | position_embeddings$ | ^n_ctx$
    | ^n_positions$ | max_length$ | scal(e|ing|ar) | multiplier | (alpha|beta)_factor$ | ^mup_
    | loss | ^seq_aux | jitter | ^norm_topk | normalize | ^scor(e|ing)_func | ^topk_method
    | ^route_norm | expert_bias | swiglu_limit | time_step | ^linear_(a_log|dt_|allow_neg)
    | ^pretraining_tp | ^ep_size | ^use_flash | _kernels$ | checkpointing | _overlap$ | ^mtp_
    | ^qk_head_dim | ^dim_model_base | _strategy$
    """,
    re.VERBOSE,
)
# Keys that are harmless at this value, which is what is modelled.
_USUAL = {"moe_layer_freq": 1, "use_bidirectional_attention": "vision", "is_causal": True}
MTP = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
DECODERS = ("text_config", "llm_config", "language_config")  # where a wrapper keeps its decoder
_TOWERS = ("vision_config", "audio_config")
_ASIDE = (*MTP, *_TOWERS, "quantization_config")
_A_SIZE = re.compile(r"(size|dim|width|rank|heads|layers|experts)$")
_SETTING_OF = {name: setting for setting, each in SETTINGS.items() for name in each.names}


def check_modelled(family: Family, config: Config, read: Collection[str]) -> None:
    """Refuse the values that make a model of another kind."""
    never = {"add_cross_attention": False, "is_encoder_decoder": False, "is_causal": True}
    for key, modelled in {**never, **family.only}.items():
        given = config.get(key)
        for value in given if isinstance(given, list) else [given]:  # a list has one a layer
            if value is not None and value != modelled:
                raise ConfigError(f"{key} of {repr(value)[:40]} is not modelled")
    for key in ("use_bidirectional_attention", "per_layer_config"):
        if config.get(key) and config[key] != _USUAL.get(key) and key not in read:
            raise ConfigError(f"{key} is not modelled in this family")


def not_understood(config: Config, read: Collection[str]) -> list[str]:
    """The other keys that may describe the model. Fractions are taken for scales and rates."""
    return [
        key
        for key, value in config.items()
        if key not in read and key not in _ASIDE and value and value != _USUAL.get(key)
        if not _HARMLESS.search(key)
        and (not isinstance(value, float) or "ratio" in key or value % 1 == 0)
    ]


def unread_keys(
    family: Family, s: Settings, keys: Keys, config: Config, read: Collection[str], is_remote: bool
) -> Iterator[Flaw]:
    """Warn of keys that disagree with the model that was read, or refuse them.

    They are refused if they give a main size, or any size of a model with code of its own.
    """
    ignored = []
    for key in not_understood(config, read):
        setting = _SETTING_OF.get(key.rpartition(".")[2], "")
        if setting and _agrees(setting, config[key], s, keys):
            continue
        names = family.names.get(setting, ())
        if names and setting in SIZES and config.keys().isdisjoint(names):
            cause = f"{family.name} does not read {key}, and takes its default for {names[-1]}"
            if is_remote or setting in ("layers", "hidden", "heads", "vocab"):
                raise ConfigError(cause)
            yield Flaw("", cause, f"rename it {names[-1]}, or remove it")
        elif is_remote and not setting and _A_SIZE.search(key) and type(config[key]) is int:
            raise ConfigError(f"{key[:60]} is a size that {family.name} does not have")
        elif is_remote and setting == "experts" and not names:
            raise ConfigError(f"has {key}, but {family.name} has no experts")
        else:
            ignored.append(key)
    if ignored:
        cause = f"{family.name} does not read {listed(ignored)}, so the model is built without them"
        yield Flaw("", cause, "if they change its shape, set that under model")


def _agrees(setting: str, value: object, s: Settings, keys: Keys) -> bool:
    """Whether a key that is not read says only what is so anyway."""
    if setting == "layer_types" and isinstance(value, list):
        letters = [LETTERS.get(str(each), "?") for each in value]
        if odd := [each for each, letter in zip(value, letters) if letter not in "FS"]:
            raise ConfigError(f"the layer type {repr(odd[0])[:40]} is not modelled in this family")
        return "".join(letters) == (layer_kinds(s) if "sliding_window" in keys else "F" * s.layers)
    if setting in ("kv_heads", "head_dim") and s.kv_rank:
        return True  # latent attention has sizes of its own
    if setting in ("window", "full_first") and not s.use_window:
        return True
    built = {"shared": keys.get("shared_experts"), "expert_width": keys.get("expert_ffn_hidden")}
    built |= {"groups": s.groups or 1, "max_groups": s.max_groups or 1}
    return value in (getattr(s, setting), (keys | built).get(setting))


def text_only(name: str) -> Flaw:
    """The warning that a multimodal model's figures are not the whole model's."""
    cause = f"only the text decoder of {name} is simulated: the parameters, memory and time"
    fix = "leave room for them, and count an image's tokens in batch.seq_len"
    return Flaw("", f"{cause} of its vision or audio encoders are left out", fix)


def left_out(*configs: Config) -> Iterator[Flaw]:
    """Warn of the parts of a checkpoint that are not simulated."""
    given = {key: value for config in configs for key, value in config.items() if value}
    if configs[0].keys() & DECODERS or given.keys() & _TOWERS:
        yield text_only(str(configs[0].get("model_type") or "this model")[:60])
    if "quantization_config" in given:
        cause = "quantization_config describes the checkpoint, and is not used for training"
        yield Flaw("", cause, "set training.precision, or training.lora.base for QLoRA")


def listed(names: list[str]) -> str:
    """Names from a config, few and short enough for a message."""
    return ", ".join(name[:60] for name in names[:30]) + " and more" * (len(names) > 30)
