"""A checkpoint's own settings for generation, as options of `generate`."""

import math
from collections.abc import Mapping
from typing import Any

from spec_jax.checkpoints.checkpoint import Presets
from spec_jax.errors import InputError, locating
from spec_jax.limits import MAX_NEW_TOKENS
from spec_jax.runtime.options import TOKEN_RULES
from spec_jax.text.options import GRAMMARS, LOGITS_OPTIONS, Options

SAME_NAME = (
    *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("no_repeat_ngram_size", "num_beams", "length_penalty", "early_stopping"),
    *("num_return_sequences", "eos_token_id", "min_p", "renormalize_logits", *TOKEN_RULES),
)
RENAMED = {
    "max_length": "max_total_tokens",
    "min_length": "min_total_tokens",
    "stop_strings": "stop",
    "prefix": "prompt_prefix",
}
SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}  # transformers'.
# These change no token. The start token is read with the checkpoint.
WITHOUT_EFFECT = {
    *("_from_model_config", "_commit_hash", "transformers_version", "pad_token_id", "bos_token_id"),
    *("decoder_start_token_id", "use_cache", "cache_implementation", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
    *("prompt_lookup_num_tokens", "disable_compile", "compile_config"),
}
OFF_AT_ONE = (
    *("typical_p", "encoder_repetition_penalty", "num_beam_groups", "guidance_scale"),
    *("num_beams", "num_return_sequences", "repetition_penalty", "length_penalty"),
)
ONLY_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p")

# These could forbid a whole answer to end, or a key or a bracket to come again.
AGAINST_GRAMMARS = ("min_new_tokens", "min_total_tokens", "no_repeat_ngram_size")


def resolve_options(keywords: Mapping[str, Any], presets: Presets) -> Options:
    """The caller's options over the checkpoint's.

    Its settings that ban or force tokens always apply. The others apply only if the caller asks for
    `generation_config` or a `task`.
    """
    keywords = {k: v for k, v in keywords.items() if v is not None or k not in TOKEN_RULES}
    wants_config, task = keywords.get("generation_config") is True, keywords.get("task")
    generation = _settings(presets)
    rules = {key: generation[key] for key in TOKEN_RULES if key in generation}
    if not wants_config and task is None:
        return _combined(rules, keywords)
    if wants_config and presets.generation is None:
        raise InputError("this checkpoint has no generation settings; leave generation_config out")
    if task is not None and (not isinstance(task, str) or task not in presets.tasks):
        tasks = ", ".join(presets.tasks) or "none"
        raise InputError(f"this checkpoint has no task {task!r}; its tasks are: {tasks}")
    settings = generation if wants_config else rules
    with locating("the checkpoint's settings"):
        own = _as_options(settings | dict(presets.tasks.get(task or "", {})))

    # As in transformers, a count of new tokens overrides a total length.
    for new, total in (
        ("max_new_tokens", "max_total_tokens"),
        ("min_new_tokens", "min_total_tokens"),
    ):
        if new in own or new in keywords:
            own.pop(total, None)
    if "max_total_tokens" in own:
        own["max_new_tokens"] = MAX_NEW_TOKENS
    if "min_new_tokens" in own and isinstance(limit := keywords.get("max_new_tokens"), int):
        own["min_new_tokens"] = min(own["min_new_tokens"], limit)
    if (own | dict(keywords)).get("num_beams", 1) == 1:
        own = {key: own[key] for key in own.keys() - {"length_penalty", "early_stopping"}}
    return _combined(own, keywords)


def _combined(own: Mapping[str, Any], keywords: Mapping[str, Any]) -> Options:
    """The checkpoint's `own` settings are for free text, and give way to the caller's grammar."""
    if any(keywords.get(name) is not None for name in (*GRAMMARS, "tools")):
        plain = {key: value for key, value in own.items() if key not in LOGITS_OPTIONS}
        if (options := Options.from_keywords({**plain, **keywords})).ranks_choices:
            return options
        if options.grammar_option:
            own = {key: value for key, value in own.items() if key not in AGAINST_GRAMMARS}
    return Options.from_keywords({**own, **keywords})


def passed_over(keywords: Mapping[str, Any], presets: Presets) -> dict[str, Any]:
    """The checkpoint's settings that would change the text, and that these options leave unused."""
    if keywords.get("generation_config"):
        return {}
    settings = _settings(presets)
    decided = {*WITHOUT_EFFECT, *TOKEN_RULES, "eos_token_id", *keywords}
    decided |= set(presets.tasks.get(keywords.get("task") or "", ()))
    decided |= {key for key, ours in RENAMED.items() if ours in keywords}
    if "temperature" in keywords or not settings.get("do_sample"):
        decided |= {"do_sample", *([] if settings.get("do_sample") else ONLY_WHEN_SAMPLING)}
    if "max_new_tokens" in keywords or settings.get("max_length") == 20:  # transformers' default.
        decided.add("max_length")
    return {k: v for k, v in settings.items() if k not in decided and not _is_off(k, v)}


def _settings(presets: Presets) -> dict[str, Any]:
    """Those that are set. A bias of minus infinity is a ban, so it is counted among those."""
    settings = {k: v for k, v in (presets.generation or {}).items() if v is not None}
    if isinstance(biases := settings.get("sequence_bias"), list):
        if banned := [ids for ids, bias in biases if bias == -math.inf]:
            settings["bad_words_ids"] = [*settings.get("bad_words_ids", ()), *banned]
        settings["sequence_bias"] = [each for each in biases if each[1] != -math.inf]
    return settings


def _is_off(key: str, value: Any) -> bool:
    return bool(value == 1) if key in OFF_AT_ONE else not value and "token_id" not in key


def _as_options(settings: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in settings.items() if value is not None}
    if settings.pop("do_sample", False):
        settings = SAMPLING_DEFAULTS | settings
    else:
        settings.pop("temperature", None)
    options = {}
    for key, value in settings.items():
        if key in SAME_NAME or key in RENAMED:
            options[RENAMED.get(key, key)] = value
        elif key not in WITHOUT_EFFECT and not _is_off(key, value):
            raise InputError(
                f"{key}={value!r:.60} is not implemented; give the options that you want "
                "yourself, without generation_config and task"
            )
    return options
