"""From two language codes to the options that make a model translate between them."""

import functools
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import langcodes
from langcodes.registry_parser import parse_registry

from spec_jax.checkpoints.checkpoint import Presets
from spec_jax.errors import InputError
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer import settings_of

log = logging.getLogger(__name__)

T5_TASK = re.compile(r"translation_(\w+?)_to_(\w+)")
MADLAD_TAG = re.compile(r"▁?<2([a-z]{2,3}(?:_\w+)?)>")
OPTIONS = ("source_language", "target_language")


class LanguagePair(NamedTuple):
    source: str  # As ISO 639 has it, such as "de". It is empty if it is not known.
    target: str
    keywords: dict[str, Any]  # The options of `generate`, with the languages in the model's way.


def language_pair(
    encoder: PromptEncoder, presets: Presets, keywords: Mapping[str, Any]
) -> LanguagePair:
    """Refuses a pair that the model lacks. `keywords` has the languages, by any usual code."""
    if encoder.takes_audio:
        raise InputError("this model takes audio; use transcribe, whose task can be translate")
    own = {name: value for name, value in keywords.items() if name not in OPTIONS}
    source, target = (keywords.get(name) for name in OPTIONS)
    for name, code in zip(OPTIONS, (source, target), strict=True):
        if not isinstance(code, str | None):
            raise InputError(f"{name} must be a code such as 'de', not {code!r:.40}")
    languages, saved = encoder.languages, settings_of(encoder.tokenizer)
    if languages.names_source:  # NLLB, M2M100 and mBART.
        source = own["source_language"] = _choose("source_language", source, languages.codes)
        target = own["target_language"] = _choose("target_language", target, languages.codes)
    elif languages.codes or "target_lang" in saved:  # Marian.
        source = _check_saved("source_language", source, saved.get("source_lang"))
        if languages.codes:
            target = own["target_language"] = _choose("target_language", target, languages.codes)
        else:
            target = _check_saved("target_language", target, saved["target_lang"])
    elif not own.get("prompt_prefix"):
        source, target, own["prompt_prefix"] = _prefix(encoder, presets, source, target)
    if source and source == target:
        raise InputError(f"source_language and target_language are both {source}")
    return LanguagePair(_language(source), _language(target), own)


def _prefix(
    encoder: PromptEncoder, presets: Presets, source: str | None, target: str | None
) -> tuple[str | None, str, str]:
    """For T5: the languages, and the words that ask for a translation between them."""
    pieces = map(MADLAD_TAG.fullmatch, encoder.tokenizer.vocabulary().values())
    if tags := [found[1] for found in pieces if found]:
        target = _choose("target_language", target, tags)
        return source, target, f"<2{target}> "
    tasks = ((T5_TASK.fullmatch(name), task.get("prefix")) for name, task in presets.tasks.items())
    prefixes = {(found[1], found[2]): prefix for found, prefix in tasks if found and prefix}
    if not prefixes:
        raise InputError(
            "this model names no languages that it translates; if it was trained with a prefix, "
            'give that as prompt_prefix, as in "translate English to German: "'
        )
    fitting = [
        pair
        for pair in prefixes
        if all(
            not ours or _matches(ours, [its])
            for ours, its in zip((source, target), pair, strict=True)
        )
    ]
    if len(fitting) != 1:
        problem = f"this model does not translate {source or 'anything'} to {target or 'anything'}"
        listed = ", ".join(map(" to ".join, prefixes))
        raise InputError(
            f"{'give source_language and target_language' if fitting else problem}; "
            f"its pairs are {listed}"
        )
    return *fitting[0], prefixes[fitting[0]]


def _check_saved(option: str, asked: str | None, saved: str | None) -> str | None:
    """A Marian's tokenizer names one language, several, or a group such as "ROMANCE" or "gem"."""
    codes = (saved or "").split("+")
    if all(each.islower() and _parsed(each) and each not in _groups() for each in codes):
        return _choose(option, asked, codes) if asked or len(codes) == 1 else None
    if asked:
        log.warning("%s=%s cannot be checked: the model lists no such languages.", option, asked)
    return asked


def _choose(option: str, asked: str | None, codes: Collection[str]) -> str:
    found = _matches(asked, codes) if asked else list(codes)
    if len(found) == 1:
        return found[0]
    if asked and found:
        raise InputError(
            f"{option}={asked} could be {' or '.join(sorted(found))}; give one of them"
        )
    problem = f"this model has no {option} {asked!r:.40}" if asked else f"{option} is needed"
    raise InputError(f"{problem}; it can be {' '.join(sorted(codes))}")


def _matches(asked: str, codes: Collection[str]) -> list[str]:
    """Those of the model's `codes` that stand for this language, in this script."""
    if asked in codes:
        return [asked]
    if (wanted := _parsed(asked)) is None:
        return []
    same = {
        code: own for code in codes if (own := _parsed(code)) and own.language == wanted.language
    }
    script = wanted.maximize().script
    in_script = [code for code, own in same.items() if own.maximize().script == script]
    found = in_script if in_script or wanted.script or wanted.territory else list(same)
    own = langcodes.Language.get(asked)
    for part, value in ("territory", own.territory), ("language", own.language), ("script", script):
        found = [c for c in found if getattr(langcodes.Language.get(c), part) == value] or found
    return found


def _parsed(code: str) -> langcodes.Language | None:
    try:
        language = langcodes.Language.get(code).prefer_macrolanguage()
    except ValueError:
        return None
    if language.language == "nb":  # Models that have "no" mean this Norwegian by it.
        language = language.update_dict({"language": "no"})
    return language if language.language and language.is_valid() else None


def _language(code: str | None) -> str:
    parsed = _parsed(code) if code else None
    return (parsed and parsed.language) or ""


@functools.cache
def _groups() -> set[str]:
    """The codes of language families, and "mul" for many languages."""
    scopes = ("collection", "special")
    return {entry["Subtag"] for entry in parse_registry() if entry.get("Scope") in scopes}
